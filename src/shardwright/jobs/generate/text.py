"""An answer's text: whole, or piece by piece as its tokens come."""

from collections.abc import Callable
from dataclasses import dataclass

from shardwright.generate.requests import Completion, Stops


@dataclass(frozen=True)
class Decoder:
    """Decodes answers. Special tokens stay, since they may mark a call or reasoning. Only the stop goes."""

    stops: Stops
    removed: tuple[str, ...]  # the user's stop strings. Those of a generation config stay, as in transformers

    def text(self, completion: Completion) -> str:
        """Returns the text of a completion so far."""
        ids = completion.token_ids
        text = self.stops.tokenizer.decode(ids[:-1] if ids[-1] in self.stops.tokens else ids)
        return text[: min((text.index(string) for string in self.removed if string in text), default=None)]


class Stream:
    """Writes one answer as it comes, and holds back what a later token could still change."""

    def __init__(self, decoder: Decoder, write: Callable[[str], None]) -> None:
        self._decoder, self._write, self._written = decoder, write, 0

    def update(self, completion: Completion) -> None:
        """Writes what is new."""
        text = self._decoder.text(completion)
        if not completion.finish_reason:
            # The start of a stop string, half a character, or a space that the tokenizer may yet tidy away.
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            starts = (size for x in self._decoder.removed for size in range(len(x)) if text.endswith(x[:size]))
            text = text[: len(text) - max(starts, default=0)].rstrip(" '")
        if len(text) > self._written:
            self._write(text[self._written :])
            self._written = len(text)
