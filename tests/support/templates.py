"""The real chat templates that the trl package ships, and a tokenizer for any template."""

import re
from collections import Counter
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardwright.data.fields import FORM, STOP, UNREAD
from shardwright.data.rows import Encoder, Reading

_TRL = find_spec("trl")  # which a bare GPU host lacks
FOLDER = Path(_TRL.origin if _TRL else __file__).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
MARKER = r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{3,30}\]"


def source(name):
    file = FOLDER / f"{name}.jinja"
    return file.read_text() if file.exists() else None


@cache
def tokenizer_for(template, markers=None):
    """A token for each byte, one for two line feeds, and one for each marker that the template spells out."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({word: index for index, word in enumerate([*alphabet, "ĊĊ"])}, [("Ċ", "Ċ")]))
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        decoders.ByteLevel(),
    )
    core.add_special_tokens(["<s>", "</s>", *dict.fromkeys(re.findall(MARKER, markers or template or ""))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def say(role, content, **rest):
    return {"role": role, "content": content, **rest}


def call(name, **arguments):
    return {"id": f"{name}00000"[:9], "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, content):
    return say("tool", content, name=name, tool_call_id=call(name)["id"])


def tool(name):
    port = {"port": {"type": "string", "description": "Where."}}
    about = {"name": name, "description": "Looks it up.", "parameters": {"type": "object", "properties": port}}
    return {"type": "function", "function": about}


def labelled(tokenizer, row, **reading):
    """Each document that our reader makes of a row, as stretches of (text, trained); and its warnings."""
    notes = Counter()
    documents = _encoder(tokenizer, **reading).row(row, notes)
    stretches = [groupby(document.tokens.tolist(), lambda token: token >= 0) for document in documents]
    texts = [[(tokenizer.decode([max(x, ~x) for x in run]), trained) for trained, run in runs] for runs in stretches]
    return texts, [note for note in notes if not note.startswith((FORM, STOP, UNREAD))]


@cache
def _encoder(tokenizer, **reading):
    return Encoder(lambda: tokenizer, Reading(len(tokenizer), **reading))


def bracketed(tokenizer, row, **reading):
    documents, _ = labelled(tokenizer, row, **reading)
    return ["".join(f"⟦{text}⟧" if trained else text for text, trained in document) for document in documents]
