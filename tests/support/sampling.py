"""Chooses a few cases of a large matrix that still cover it."""

from collections import Counter
from itertools import combinations


def covering(cases, strength=1, most=None):
    """Indices of cases, each a tuple of values, among which every `strength` values that meet in any case meet.

    With `most`, those that cover the most.
    """
    marks = [set(combinations(enumerate(map(repr, case)), min(strength, len(case)))) for case in cases]
    missing, chosen, uses = set().union(*marks), [], Counter()
    while missing:
        # Among equals, the values that have been used least: so a short list of values does not alias with a long one.
        best = max(range(len(cases)), key=lambda i: (len(marks[i] & missing), -sum(uses[mark] for mark in marks[i])))
        chosen.append(best)
        missing -= marks[best]
        uses.update(marks[best])
    return sorted(chosen[:most])
