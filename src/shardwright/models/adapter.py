"""A folder with a LoRA adapter, as peft or we wrote it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from shardwright.errors import ShardwrightError, brief
from shardwright.models.outputs import Outputs
from shardwright.runtime import model_files
from shardwright.weights import files, hub

VERSION, KEY = 1, "shardwright"  # of our note in the header of its weights, which peft does not read


def library() -> Any:
    """Imports peft, or says how to install it."""
    try:
        import peft
    except ImportError:
        raise ShardwrightError("LoRA needs peft; run pip install peft") from None
    return peft


def read_config(folder: Path) -> Any:
    """Reads a folder's adapter_config.json with peft."""
    try:
        return library().PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError, OSError, AttributeError) as error:
        raise ShardwrightError(
            f"{folder / 'adapter_config.json'} is not a config that peft can use ({brief(error)}); fetch it again"
        ) from None


def header(base: dict[str, Any]) -> dict[str, str]:
    """Returns the metadata of an adapter's safetensors file, which records the base that it was trained on."""
    return {"format": "pt", KEY: json.dumps({"version": VERSION} | base)}


@dataclass(frozen=True)
class Adapter:
    """A saved LoRA adapter: its folder, its config and what it records of its base. Its weights are not read yet."""

    source: hub.ModelFiles
    file: Path
    config: Any
    base: dict[str, Any]  # if we trained it: the base's fingerprint, `packed`, `overrides` and `outputs`
    vocabulary: int  # of its own embedding or head, or 0
    is_cut: bool = False  # its base has been given fewer layers

    @classmethod
    def at(cls, source: hub.ModelFiles, alone: bool = False) -> "Adapter | None":
        """Returns the adapter in a folder, or None. With `alone`, also None if the folder holds a model too."""
        if (file := source.adapter_file()) is None or (alone and source.has_model()):
            return None
        ends = (".embed_tokens", ".wte", ".lm_head", ".embed_in", ".embeddings", ".word_embeddings")
        shapes = {key.replace(".base_layer", ""): x.shape for key, x in files.open_tensors([file]).items()}
        rows = [shape[0] for key, shape in shapes.items() if key.removesuffix(".weight").endswith(ends) and shape]
        return cls(source, file, read_config(source.folder), _base(file), max(rows, default=0))

    def outputs(self, of_base: Outputs | None) -> Outputs | None:
        """Returns its outputs, if it is a classifier's. Of an adapter that peft saved, only their count is known."""
        if record := self.base.get("outputs"):
            return Outputs.stored(record)
        heads = ("base_model.model.score.weight", "base_model.model.classifier.weight")
        counts = [x.shape[0] for key, x in files.open_tensors([self.file]).items() if key in heads]
        if self.config.task_type == "SEQ_CLS" and of_base is None and not counts:
            raise ShardwrightError(f"{self.source.name} is a classifier's adapter, and has no head; save it again")
        return of_base or (Outputs.counted(counts[0]) if counts else None)

    def locate_base(self, code: bool) -> hub.ModelFiles:
        """Finds the model that the adapter's config names. `code` also fetches that model's own code."""
        try:
            if not self.config.base_model_name_or_path:
                raise ShardwrightError("it names none")
            return hub.locate(self.config.base_model_name_or_path, self.config.revision, code)
        except ShardwrightError as error:
            raise ShardwrightError(
                f"{self.source.name} is an adapter, whose base cannot be opened ({str(error).partition('; ')[0]}); "
                "correct base_model_name_or_path in its adapter_config.json"
            ) from None

    def has_own_tokenizer(self, base: hub.ModelFiles) -> bool:
        """Whether the adapter's folder has a tokenizer that differs from its base's."""
        names = model_files.companions(self.source.folder)
        pairs = [(self.source.folder / name, base.folder / name) for name in names]
        is_whole = any(name.startswith("tokenizer") for name in names)
        return is_whole and not all(
            theirs.is_file() and theirs.read_bytes() == file.read_bytes() for file, theirs in pairs
        )


def _base(file: Path) -> dict[str, Any]:
    if file.suffix != ".safetensors":
        return {}
    with safe_open(file, "np") as opened:
        text = (opened.metadata() or {}).get(KEY)
    try:
        found: Any = {"version": VERSION} if text is None else json.loads(text)
        if found["version"] != VERSION:
            raise ShardwrightError(f"{file} has format {found['version']}, from a later release; upgrade shardwright")
        tables = {key: dict(found.get(key, {})) for key in ("overrides", "digests")}
        outputs = {"outputs": Outputs.stored(found["outputs"]).record()} if "outputs" in found else {}
        return tables | outputs | {key: found.get(key) for key in ("packed", "fingerprint")}
    except (ValueError, TypeError, KeyError) as error:
        raise ShardwrightError(f"{file} is damaged ({brief(error)}); fetch it again") from None
