"""Tokenizes a rendered chat that has images. The template writes a mark for each, which the processor expands."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data import tokenizing
from shardwright.data.chat.foreign import with_start_token
from shardwright.data.chat.labels import Labeller
from shardwright.data.chat.messages import IMAGE, Message
from shardwright.data.chat.template import ASKED, USER
from shardwright.data.examples import Chat
from shardwright.data.images.processing import Processing, loader_of
from shardwright.errors import ShardwrightError, counted
from shardwright.families.vision.images import Image, illustrated


class Expander:
    """Reads chats' images, and puts their tokens in place."""

    def __init__(self, processing: Processing, tokenizer: Any, labeller: Callable[[Any], Labeller]) -> None:
        """Chats with images get the processor's template, as they do in transformers, unless the user has named one."""
        self._processing, processor = processing, processing.processor
        is_own = processor.chat_template and tokenizer.chat_template == processor.tokenizer.chat_template
        self._tokenizer = with_start_token(tokenizer, processor.chat_template if is_own else tokenizer.chat_template)
        self.labeller, self._verified = labeller(self._tokenizer), set[bool]()

    @cached_property
    def _mark(self) -> str:
        """What the template writes for an image, from its first special token to its last."""
        template, tokenizer = self.labeller.dialect({})[0], self._tokenizer
        texts = (template.attempt([message]) for message in (Message("user", IMAGE + ASKED, images=(None,)), USER))
        seen, plain = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts)
        start = len(os.path.commonprefix([seen, plain]))  # noqa: RUF071
        stop = len(seen) - len(os.path.commonprefix([seen[start:][::-1], plain[start:][::-1]]))  # noqa: RUF071
        if not (special := [at for at in range(start, stop) if seen[at] in tokenizer.added_tokens_decoder]):
            raise ShardwrightError(
                "the row has an image, which this chat template drops; pass a --chat-template with it"
            )
        return str(tokenizer.decode(seen[special[0] : special[-1] + 1], clean_up_tokenization_spaces=False))

    def read(self, chat: Chat, folder: Path) -> Chat:
        """Returns the chat with each image checked, as an `Image` and its text."""
        return replace(chat, images=[self._processing.read(value, folder, self._mark) for value in chat.images])

    def stored(self, chat: Chat, text: str, spans: Sequence[tuple[int, int]], is_whole: bool = True) -> np.ndarray:
        """Returns a document, as `tokenizing.stored` does. Unless it `is_whole`, it may lack the chat's last images."""
        places = [found.start() for found in re.finditer(re.escape(self._mark), text)]
        if len(places) > len(chat.images) or (is_whole and len(places) < len(chat.images)):
            raise ShardwrightError(
                f"the row has {counted(len(chat.images), 'image')}, and its rendered text has {self._mark} "
                f"{counted(len(places), 'time')}; "
                "remove that from the messages' text, or pass a --chat-template that keeps every image"
            )
        images: list[Image] = [image for image, _ in chat.images[: len(places)]]
        written = [expansion for _, expansion in chat.images[: len(places)]]
        expanded = "".join(x for pair in zip(text.split(self._mark), [*written, ""], strict=True) for x in pair)
        shifts = np.cumsum([0, *(len(x) - len(self._mark) for x in written)])
        moved = [
            (a + int(shifts[np.searchsorted(places, a)]), b + int(shifts[np.searchsorted(places, b)])) for a, b in spans
        ]
        tokens = tokenizing.stored(self._tokenizer, expanded, moved)
        ids = np.maximum(tokens, ~tokens)
        types = (ids == self._processing.placeholder).astype(np.int8)
        if types.sum() != sum(loader_of(image).tokens for image in images):
            raise ShardwrightError("a message's text holds the token that stands for an image's patch; remove it")
        if images and (len(images) > 1) not in self._verified:
            theirs = self._processing.run(text, [loader_of(image).file() for image in images])["input_ids"][0]
            ours = self._processing.processor.tokenizer(expanded, add_special_tokens=False)["input_ids"]
            if not np.array_equal(theirs, ours):  # not `ids`, which may have tokens that the run has added
                raise ShardwrightError(
                    "the processor gives an image other tokens in this row than alone; use rows of one image, or "
                    "pass its batches to sw.forward_backward"
                )
            self._verified.add(len(images) > 1)
        return illustrated(np.where(types, ~ids, tokens), images, types)
