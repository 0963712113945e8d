"""What a classifier's outputs mean, as its config and an adapter's note record it."""

import copy
from dataclasses import asdict, dataclass
from typing import Any

import transformers

from shardwright.errors import ShardwrightError
from shardwright.families import classifier

MOST = 1 << 20


@dataclass(frozen=True)
class Outputs:
    """The names of a classifier's outputs, its kind of loss, and the token that it skips."""

    names: tuple[str, ...]
    problem_type: str | None = None
    pad_token_id: int | None = None  # None leaves the config's

    @classmethod
    def counted(cls, count: Any, problem_type: str | None = None) -> "Outputs":
        """Returns so many outputs, with transformers' default names."""
        if type(count) is not int or not 0 < count <= MOST:
            raise ShardwrightError(f"num_labels is {count!r}; give a whole number from 1 to {MOST:,}")
        return cls(tuple(f"LABEL_{index}" for index in range(count)), problem_type)

    @classmethod
    def of(cls, config: Any) -> "Outputs":
        """Reads a classifier's config."""
        names = tuple(str(name) for _, name in sorted(config.id2label.items(), key=lambda item: int(item[0])))
        return cls(names, config.problem_type, classifier.padding_id(config))

    @classmethod
    def stored(cls, record: dict[str, Any]) -> "Outputs":
        """Reads what `record` wrote."""
        return cls(tuple(record["names"]), record["problem_type"], record["pad_token_id"])

    def record(self) -> dict[str, Any]:
        """Returns it as JSON values."""
        return asdict(self) | {"names": list(self.names)}

    def given_to(self, config: Any) -> Any:
        """Returns a copy of a config, as that of a classifier with these outputs."""
        made, classes = copy.deepcopy(config), transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if not classifier.classifies(config):
            if type(config) not in classes:
                raise ShardwrightError(
                    f"transformers has no sequence classifier for {config.model_type}, so nothing could open the "
                    "result; use a family that has one"
                )
            made.architectures = [classes[type(config)].__name__]
        made.id2label = dict(enumerate(self.names))
        made.label2id = {name: index for index, name in made.id2label.items()}
        made.problem_type = self.problem_type or made.problem_type
        if self.pad_token_id is not None:
            made.get_text_config().pad_token_id = self.pad_token_id
        return made
