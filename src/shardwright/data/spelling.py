"""Tokenizes a text, and finds each token's place in it from the token's own bytes where those spell the text.

That takes a third less time than the tokenizer's offsets, which it carries through every stage of its work.
"""

import re
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tokenizers.decoders import ByteLevel

from shardwright.families import internals

# A byte-level vocabulary writes the printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + index: byte for index, byte in enumerate(x for x in range(256) if x not in _PRINTABLE)}
_TRIAL = "Two  words, \u00e9\u9be8 \U0001f40b\n\n   end "


class _Speller(dict[int, bytes]):
    """The bytes of the tokens that have been seen."""

    def __init__(self, backend: Any) -> None:
        super().__init__({index: token.content.encode() for index, token in backend.get_added_tokens_decoder().items()})
        self._backend, self._is_byte_level = backend, isinstance(backend.decoder, ByteLevel)

    def __missing__(self, index: int) -> bytes:
        token = self._backend.id_to_token(index) or ""
        if self._is_byte_level:
            self[index] = token.translate(_BYTES).encode("latin-1", "ignore")
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):
            self[index] = bytes.fromhex(token[3:5])
        else:
            self[index] = token.replace("\u2581", " ").encode()
        return self[index]

    def tokens(self, text: str) -> tuple[np.ndarray, np.ndarray] | None:
        """None if the tokens spell another text, as they do when the tokenizer normalizes it."""
        ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        pieces, whole = list(map(self.__getitem__, ids)), text.encode()
        sizes = np.fromiter(map(len, pieces), np.int64, len(ids))
        if b"".join(pieces) != whole or not sizes.all():
            return None
        offsets = np.empty((len(ids), 2), np.int64)
        offsets[:, 1] = sizes.cumsum()
        offsets[:, 0] = offsets[:, 1] - sizes
        if not text.isascii():
            character = np.cumsum(np.frombuffer(whole, np.uint8) >> 6 != 2) - 1  # that each byte belongs to
            offsets = character[offsets - (0, 1)] + (0, 1)
        return np.array(ids, np.int64), offsets


_spellers: WeakKeyDictionary[Any, _Speller | None] = WeakKeyDictionary()


def _as_reported(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray]:
    wanted = {"return_offsets_mapping": True, "return_attention_mask": False, "return_token_type_ids": False}
    encoded = tokenizer(text, add_special_tokens=False, verbose=False, **wanted)
    offsets = np.fromiter(chain.from_iterable(encoded["offset_mapping"]), np.int64).reshape(-1, 2)
    return np.array(encoded["input_ids"], np.int64), offsets


def _speller_for(tokenizer: Any) -> _Speller | None:
    """None for a tokenizer that adds a space to a text, or trims its offsets."""
    if not internals.encodes_by_its_backend(tokenizer):
        return None
    expected, speller = _as_reported(tokenizer, _TRIAL), _Speller(tokenizer.backend_tokenizer)
    found = speller.tokens(_TRIAL)
    return speller if found and all(map(np.array_equal, found, expected)) else None


def tokens(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a text's token ids, with no special ones added, and the characters at which each starts and ends."""
    if tokenizer not in _spellers:
        _spellers[tokenizer] = _speller_for(tokenizer)
    speller = _spellers[tokenizer]
    return (speller is not None and speller.tokens(text)) or _as_reported(tokenizer, text)
