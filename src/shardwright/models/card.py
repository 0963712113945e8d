"""The model card of a saved model: its base, its licence, how it was made, and its figures.

It is meant to be published, so it has no local path, no URL and no text of the data.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from shardwright.config.declaration import Option, Options
from shardwright.config.judging import METRICS
from shardwright.data.chat.formats import FORMATS
from shardwright.data.sources import KINDS, suffix_of
from shardwright.runtime.model_files import CARD

TAG = "shardwright"
HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
LICENCE = {"license": r"[\w.+-]+", "license_name": r"[\w .+-]+", "license_link": r"https://[\w./%+-]+"}
PLACEHOLDERS = {
    "model": "MODEL",
    "checkpoint": "CHECKPOINT",
    "teacher": "TEACHER",
    "data": "DATA",
    "eval_data": "HELD_OUT",
}
LEFT_OUT = ("overwrite", "resume", "resume_from", "project", "run_name", "wandb", "tensorboard", "timeout")


@dataclass(frozen=True)
class Card:
    """What a card says."""

    base: str | None = None  # the nearest ancestor that is on the hub
    licence: Mapping[str, str] = field(default_factory=dict)  # that ancestor's
    commands: Sequence[str] = ()  # from that ancestor on, as far as they are known
    datasets: Sequence[str] = ()  # those of the hub
    figures: Mapping[str, float] = field(default_factory=dict)
    relation: str = "finetune"

    @classmethod
    def of_source(cls, folder: Path | None) -> "Card":
        """Returns what is inherited from the model in a folder. Its own figures do not hold for another model."""
        if folder is None:
            return cls()
        about, text = dict[str, Any](), ""
        with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
            about, text = metadata_load(folder / CARD) or {}, (folder / CARD).read_text("utf-8")
        licence = {key: about[key] for key, form in LICENCE.items() if re.fullmatch(form, str(about.get(key) or ""))}
        if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(folder)):
            return cls(cached[1].replace("--", "/"), licence)
        if TAG not in _listed(about.get("tags")):  # its base_model would be that of the model before it
            return cls(None, licence)
        bases, datasets = (
            [x for x in _listed(about.get(key)) if re.fullmatch(r"[\w./-]+", x)] for key in ("base_model", "datasets")
        )
        figures = {name: float(x) for name, x in re.findall(r"^\| ([\w ,/]+) \| (-?\d[\d.e+-]*) \|$", text, re.M)}
        commands = re.findall(r"^    (shardwright .*)$", text, re.M)
        return cls(next(iter(bases), None), licence, commands, datasets, figures, str(about.get("base_model_relation")))

    def after(self, name: str, options: Options, relation: str | None = None) -> "Card":
        """Returns the card of the model that the command `name` makes of this one, with no figures yet."""
        data = [
            x.partition("#")[0] for x in getattr(options, "data", None) or () if isinstance(x, str) and _is_on_hub(x)
        ]
        datasets = dict.fromkeys([*self.datasets, *(re.split("[@:]", one)[0] for one in data)])
        commands = [*self.commands, options.as_command(name, _public)]
        return replace(self, commands=commands, datasets=list(datasets), figures={}, relation=relation or "finetune")

    def write(self, folder: Path) -> None:
        """Writes it into the folder of a model or an adapter."""
        is_adapter = (folder / "adapter_config.json").exists()
        relation = "adapter" if is_adapter else "quantized" if self.relation == "quantized" else "finetune"
        about: dict[str, Any] = {
            "library_name": "peft" if is_adapter else "transformers",
            "tags": [TAG],
            **self.licence,
        }
        about |= {"base_model": self.base, "base_model_relation": relation} if self.base else {}
        about |= {"datasets": list(self.datasets)} if self.datasets else {}
        kind = {
            "adapter": "A LoRA adapter for",
            "quantized": "A quantized model made from",
            "finetune": "A model made from",
        }[relation]
        licence = self.licence.get("license_name") or self.licence.get("license")
        parts = [
            f"---\n{yaml.safe_dump(about, sort_keys=False)}---",
            f"# {kind} {self.base or 'a local model'}",
            f"It was saved by Shardwright, and opens in {about['library_name']}. "
            + (f"Its base's licence is {licence}." if licence else "Its base's card names no licence.")
            + " The data may have terms of its own.",
        ]
        if self.commands:
            lines = "\n".join(f"    {' '.join(command.split())}" for command in self.commands)
            parts += ["## How it was made", "Words in capitals stand for local files.", lines]
        shown = {name: x for name, x in self.figures.items() if math.isfinite(x) and re.fullmatch(r"[\w ,/]+", name)}
        if shown:
            rows = [f"| {name} | {value:.{'6g' if value % 1 else '0f'}} |" for name, value in shown.items()]
            parts += ["## Figures", "\n".join(["| Figure | Value |", "| --- | --- |", *rows])]
        (folder / CARD).write_text("\n\n".join(parts) + "\n", "utf-8", "replace")


def _listed(value: Any) -> list[str]:
    return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]


def _is_on_hub(name: str) -> bool:
    bare = name.partition("#")[0]
    is_id = re.fullmatch(rf"{HUB_ID}(@[\w.-]+)?(:[\w.%:+\[\]-]+)?", bare) and suffix_of(Path(bare)) not in (
        *KINDS,
        ".py",
    )
    return bool(is_id) and not os.path.lexists(bare.partition("/")[0]) and "images_in=" not in name


def _public(one: Option, value: Any) -> Any:
    """An option's value as the card shows it."""
    if one.name in LEFT_OUT:
        return None
    if not one.is_private:
        return value

    def shown(given: Any) -> str:
        if one.name == "best_by":  # a set is named after its file
            return re.sub(r"[^:]*/", "HELD_OUT/", given)
        if (
            isinstance(given, str)
            and one.name != "out"
            and (given in ("random", *METRICS, *FORMATS) or _is_on_hub(given))
        ):
            return given
        function = re.search(r"\.py(:\w+)?$", given) if isinstance(given, str) else None
        return f"FILE{function[0]}" if function else PLACEHOLDERS.get(one.name, one.name.upper())

    return list(map(shown, value)) if one.is_repeated else shown(value)
