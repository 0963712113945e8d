"""Finds a row's images, and where each stands in its chat."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardwright.data.chat.messages import IMAGE, Message, Nth
from shardwright.data.examples import Chat
from shardwright.data.fields import FORM, UNREAD, Notes, is_blank, parsed
from shardwright.errors import ShardwrightError, counted

TAG = "<image>"  # LlamaFactory's and LLaVA's
_FIELD = re.compile(r"(decoded_)?(image|img|picture)s?(_(url|path|file|bytes|base64)s?)?")
_FILE = re.compile(r"[^\n]+\.(png|jpe?g|webp|gif|bmp|tiff?|avif)", re.IGNORECASE)
SHOWN, UNSHOWN = FORM + "shown", FORM + "unshown"  # forms of rows: with images, and with a tag but no image


def image_fields(fields: Mapping[str, Any]) -> list[str]:
    """Returns the names of a row's fields that have images. The first is read; the others may say its source.

    A picture that is in the row goes before a path, and that before a URL. `file_name` is the hub's image folders'.
    """
    given = {name: _listed(x)[0] for name, x in fields.items() if _FIELD.fullmatch(name) and not is_blank(x)}
    names = sorted(given, key=lambda name: (not _is_picture(given[name]), "://" in str(given[name])[:8], len(name)))
    return names or ["file_name"] * _is_file(fields.get("file_name"))


def _is_picture(value: Any) -> bool:
    return ("bytes" in value and "path" in value) if isinstance(value, Mapping) else hasattr(value, "getbands")


def _is_file(value: Any) -> bool:
    return isinstance(value, str) and bool(_FILE.fullmatch(value))


def _verify_none_meant(chat: Chat, fields: Mapping[str, Any], notes: Notes) -> None:
    """Refuses a chat with no image whose row seems to have one under another name."""
    is_tagged = any(re.search(r"<image[ _]?\d*>", x.content) for x in chat.prompt if x.role != "assistant")
    for name, value in fields.items():
        if any(_is_picture(one) or (is_tagged and _is_file(one)) for one in _listed(value)[:1]):
            raise ShardwrightError(
                f"the row's {name} is a picture, which the model would not see; put it in a field images, or remove it"
            )
    notes.update([UNSHOWN] * is_tagged)


def placed(chat: Chat, fields: dict[str, Any], notes: Notes) -> Chat:
    """Returns the chat with its images, and a mark in its messages for each. Takes them out of `fields`.

    They stand at the messages' image parts, or else at their tags, or else before the first question, as in TRL.
    """
    names, prompt = image_fields(fields), chat.prompt
    if not names and not any(message.images for message in chat.messages):
        _verify_none_meant(chat, fields, notes)
        return chat
    notes[SHOWN] += 1
    given = _listed(fields[names[0]]) if names else []
    if len(names) > 1 and "_" not in names[0] + names[1] and _listed(fields[names[1]]) != given:
        raise ShardwrightError(f"the row has both {names[0]} and {names[1]}, which differ; keep one of them")
    notes.update(UNREAD + name for name in names[1:])
    for name in names:
        del fields[name]
    if not any(message.images for message in chat.messages):
        prompt = [_tagged(message) if message.role != "assistant" else message for message in prompt]
    if not any(message.images for message in prompt) and (asks := [m.role == "user" for m in prompt]).count(True):
        first = prompt[at := asks.index(True)]
        prompt = [*prompt[:at], _tagged(replace(first, content=TAG * len(given) + first.content)), *prompt[at + 1 :]]
    if any(message.images for message in chat.messages if message.role == "assistant" or message not in chat.prompt):
        raise ShardwrightError("an answer has an image, which the model cannot write; move it to a message of the user")
    wanted = [source for message in prompt for source in message.images]
    if (indices := {x.index for x in wanted if isinstance(x, Nth)}) and indices != set(range(len(given))):
        raise ShardwrightError(
            f"the row has {counted(len(given), 'image')}, and its parts name {sorted(indices)}; count from 0"
        )
    wanted = [given[x.index] if isinstance(x, Nth) else x for x in wanted]
    given = [] if indices or wanted == given else given
    if (count := sum(source is None for source in wanted)) != len(given):
        raise ShardwrightError(
            f"the row has {counted(len(given), 'image')}, and its messages have places for {count}; "
            "make the two counts agree"
        )
    if sum(message.content.count(IMAGE) for message in chat.messages if not message.images):
        raise ShardwrightError(f"a message holds the character U+{ord(IMAGE):X}, which is not text; remove it")
    return replace(chat, prompt=prompt, images=[given.pop(0) if source is None else source for source in wanted])


def _tagged(message: Message) -> Message:
    return replace(message, content=message.content.replace(TAG, IMAGE), images=(None,) * message.content.count(TAG))


def _listed(value: Any) -> list[Any]:
    with suppress(ShardwrightError):  # a file's name may begin with a bracket too
        value = parsed(value, "") if isinstance(value, str) and value.lstrip().startswith("[") else value
    return list(value) if isinstance(value, list | tuple) and value else [value]
