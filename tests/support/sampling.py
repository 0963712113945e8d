"""A covering design: a few cases of a large matrix, among which every value of every argument occurs."""

import random
from collections import Counter
from itertools import combinations


def covering(cases, seed, strength=1, most=None):
    """Indices of the chosen cases, each of which is a tuple of values. The seed decides which values meet.

    With a strength of 2, every pair of values occurs. `most` stops the choice early.
    """
    values = [set(combinations(enumerate(map(repr, case)), strength)) for case in cases]
    order = random.Random(seed).sample(range(len(cases)), len(cases))
    missing, chosen, uses = set().union(*values), [], Counter()
    while missing and len(chosen) != most:
        # Among equals, the values that have been used least: so a short list of values does not alias with a long one.
        best = max(order, key=lambda i: (len(values[i] & missing), -sum(uses[value] for value in values[i])))
        chosen.append(best)
        missing -= values[best]
        uses.update(values[best])
    return sorted(chosen)
