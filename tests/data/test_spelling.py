"""Offsets that come from the tokens' bytes are the tokenizer's own."""

import random
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from shardwright.data import spelling
from tests.support import tiny

PIECES = [*"a \n\t\r\0=\x7f\xa0\xad\u00e9\u0301\u9be8\u2581\u0120\U0001f40b", " the", "   ", "<0x41>", "<|im_end|>"]


def like_gemma():
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581athe", "th", "the", "\u2581the"]
    merges = [("t", "h"), ("th", "e"), ("\u2581", "the")]
    backend = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "\u2581")
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def composing():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def named(name):
    return lambda: AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize(
    ("make", "spells"),
    [(named(tiny.SMOL), True), (composing, True), (like_gemma, True), (named("google-t5/t5-small"), False)],
)
def test_ids_and_offsets_are_those_of_the_tokenizer(make, spells, monkeypatch):
    tokenizer, draw = make(), random.Random(0)
    for text in ["", *("".join(draw.choices(PIECES, k=draw.randrange(12))) for _ in range(500))]:
        expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, offsets = spelling.tokens(tokenizer, text)
        assert (ids.tolist(), list(map(tuple, offsets.tolist()))) == (expected.input_ids, expected.offset_mapping), text

    asked, real = [], spelling._as_reported
    monkeypatch.setattr(spelling, "_as_reported", lambda *given: asked.append(given) or real(*given))
    spelling.tokens(tokenizer, topics["types"] + " \u9be8<|im_end|>")
    assert bool(asked) != spells


def test_a_tokenizer_that_changes_the_text_in_python_is_called():
    class Masking(PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(text.replace("secret", "hidden"), **options)

    tokenizer = Masking(tokenizer_object=named(tiny.SMOL)().backend_tokenizer)
    assert tokenizer.decode(spelling.tokens(tokenizer, "a secret")[0]) == "a hidden"
