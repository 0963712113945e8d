"""A chat template that is not the model's own: a file's, or another model's."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import transformers

from shardwright.data.chat.formats import FORMATS
from shardwright.data.chat.labels import Labeller
from shardwright.data.chat.template import ANSWER, ANSWERED, USER, Rejected
from shardwright.data.files import decoding
from shardwright.errors import ShardwrightError, brief
from shardwright.runtime import paths

WAY_OUT = f"give a Jinja file, the folder or hub id of a chat model, or one of {', '.join(FORMATS)}"


def with_template(tokenizer: Any, name: str) -> tuple[Any, dict[str, bool]]:
    """Copies a tokenizer and gives it the chat template `name`.

    Also returns the control tokens that it lacks for that template, with whether each is special.
    """
    path, made = paths.given(name), copy.deepcopy(tokenizer)
    known, donor = None if path.exists() else FORMATS.get(name), None
    if known and known.template:
        made.chat_template = known.template
    elif path.is_file():
        made.chat_template = _read(path)
    elif not is_own(tokenizer, name):
        donor = _donor(known.model if known else name, path)
        made.chat_template = donor.chat_template
    template, borders = Labeller(made, ()).dialect({})
    try:
        if ANSWERED not in template.render([USER, ANSWER]):
            raise Rejected("it does not write a chat's messages")
    except Rejected as error:
        reason = str(error).removesuffix("; mend or remove it").replace("the row", "a plain chat")
        raise ShardwrightError(f"--chat-template {name} cannot be used: {reason}; {WAY_OUT}") from None
    wanted = dict.fromkeys(re.findall(r"<\|\w+\|>", known.template if known else ""), True)
    if donor is not None:
        special = {token.content for token in donor.added_tokens_decoder.values() if token.special}
        own = {key: getattr(tokenizer, key) or "" for key in ("bos_token", "eos_token")}
        wanted = {token: token in special for token in Labeller(donor, ()).dialect(own)[1].added_tokens}
    wanted |= dict.fromkeys(filter(None, (borders.inner_stop, borders.last_stop, borders.call_stop)), True)
    return made, {token: special for token, special in wanted.items() if not is_token(made, token)}


def is_own(tokenizer: Any, name: str) -> bool:
    """Whether `name` is that of a family, and the tokenizer's template is one of that family's."""
    marker = FORMATS[name].marker if name in FORMATS and not Path(name).exists() else ""
    return bool(marker) and marker in str(tokenizer.chat_template)


def with_start_token(tokenizer: Any, template: Any) -> Any:
    """Copies a tokenizer and gives it a processor's template.

    Unlike a tokenizer, a processor adds the start token to a chat whose template does not write it.
    """
    made, start = copy.copy(tokenizer), tokenizer.bos_token
    made.chat_template = template
    adds = start and isinstance(template, str) and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    if adds and not Labeller(made, ()).dialect({})[0].attempt([USER]).startswith(start):
        made.chat_template = "{{ bos_token }}" + template
    return made


def with_processors_template(tokenizer: Any, folder: Path) -> Any:
    """Gives a tokenizer that has no template its processor's, which older vision-language models keep apart."""
    file = folder / "chat_template.json"
    return with_start_token(tokenizer, _read(file)) if not tokenizer.chat_template and file.is_file() else tokenizer


def is_token(tokenizer: Any, text: str) -> bool:
    """Whether the tokenizer encodes `text` as one token."""
    return text in tokenizer.get_added_vocab() or tokenizer.tokenize(text) == [text]


def _read(path: Path) -> Any:
    text = "".join(decoding.chunks(path))
    if path.suffix.lower() != ".json":
        return text
    try:
        found = json.loads(text)["chat_template"]
        return found if isinstance(found, str) else {entry["name"]: entry["template"] for entry in found}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ShardwrightError(f"--chat-template {path} has no chat_template in it; {WAY_OUT}") from None


def _donor(name: str, path: Path) -> Any:
    if not path.is_dir() and (path.suffix in (".jinja", ".j2", ".json", ".txt") or name.startswith((".", "/", "~"))):
        raise ShardwrightError(f"--chat-template {name} does not exist; {WAY_OUT}")
    try:
        donor = transformers.AutoTokenizer.from_pretrained(path if path.is_dir() else name, trust_remote_code=False)
    except Exception as error:  # the hub and the tokenizers library have no common base for their errors
        raise ShardwrightError(f"--chat-template {name} cannot be read ({brief(error)}); {WAY_OUT}") from None
    if not donor.chat_template and (path / "chat_template.json").is_file():  # where a processor keeps it
        donor.chat_template = _read(path / "chat_template.json")
    if not donor.chat_template:
        raise ShardwrightError(f"--chat-template {name} has no chat template; {WAY_OUT}")
    return donor
