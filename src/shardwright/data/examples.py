"""What a row of data says, whichever shape it was written in. `shapes.py` reads rows into these."""

from dataclasses import dataclass, field
from typing import Any

from shardwright.data.chat.messages import Message


@dataclass(frozen=True)
class Chat:
    """A conversation, and the ways in which it goes on: none for a bare prompt, one, or a chosen and a rejected one."""

    prompt: list[Message]
    answers: list[list[Message]]
    trains_history: bool = False  # whether a fine-tune also learns the answers inside the prompt
    given: dict[str, Any] = field(default_factory=dict)  # its tools and documents
    options: dict[str, Any] = field(default_factory=dict)  # the template's variables
    images: list[Any] = field(default_factory=list)  # as the row gives them; once read, each `Image` with its text

    @property
    def messages(self) -> list[Message]:
        return [*self.prompt, *(message for answer in self.answers for message in answer)]

    @property
    def reasons(self) -> bool:
        """Whether any message has reasoning."""
        return any(message.reasoning for message in self.messages)

    def texts(self) -> list[str]:
        """Lists the content and the reasoning of each message."""
        return [text for message in self.messages for text in (message.content, message.reasoning)]


@dataclass(frozen=True)
class Completion:
    """A prompt and its continuations as plain text, with no chat template."""

    prompt: str
    answers: list[str]

    def texts(self) -> list[str]:
        """Lists the prompt joined to each answer."""
        return [self.prompt + answer for answer in self.answers or [""]]


@dataclass(frozen=True)
class Text:
    """Running text, all of which is trained on."""

    text: str

    def texts(self) -> list[str]:
        return [self.text]


@dataclass(frozen=True)
class TokenIds:
    """A row that is tokenized already: `input_ids` with its labels and masks, or a prompt's ids and its answers'."""

    columns: dict[str, Any]
    answers: list[Any] = field(default_factory=list)


Example = Chat | Completion | Text | TokenIds
