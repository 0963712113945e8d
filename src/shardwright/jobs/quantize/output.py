"""The result on disk: a file for each block as it is finished, and a record from which a killed run goes on.

Until all is done they are in `.quantizing` inside the output folder. Only rank 0 uses this.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardwright.checkpoint import migrations
from shardwright.config.quantize import QuantizeOptions
from shardwright.data.rows import LABELS
from shardwright.errors import ShardwrightError, brief
from shardwright.jobs.quantize import compressed
from shardwright.jobs.quantize import recipe as recipes
from shardwright.jobs.quantize.report import LayerReport, Report
from shardwright.jobs.quantize.targets import Targets
from shardwright.models import saving
from shardwright.models.card import Card
from shardwright.runtime import durable, output
from shardwright.runtime.logs import log
from shardwright.weights import files, writing
from shardwright.weights.quantized.scheme import Scheme

VERSION = 3
REPORT_VERSION = 1
REPORT = "quantization_report.json"
UNFINISHED, PROGRESS, SAMPLES = ".quantizing", "progress.json", "samples.json"


@dataclass(frozen=True)
class Rules:
    """The rules under which a run began. A resumed run keeps them, so that its blocks match the finished ones."""

    overwrite: bool  # it may replace a model that is in the folder
    as_published: bool = True  # the model is loaded in its published class, with its towers
    for_servers: bool = True  # layers that a server's kernels do not fit are left unquantized

    @classmethod
    def of_unfinished(cls, out: Path) -> "Rules":
        """Reads them from the progress record in `out`."""
        record = _progress(out / UNFINISHED / PROGRESS)
        return cls(bool(record["overwrite"]), bool(record["as_published"]), bool(record["for_servers"]))


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, IndexError, RecursionError) as error:
        raise ShardwrightError(f"{file} is damaged ({brief(error)}); start again with --overwrite") from None


def _progress(file: Path) -> dict[str, Any]:
    """The progress record, in today's format."""
    with _reading(file):
        record = json.loads(file.read_bytes())
        if record["version"] not in range(1, VERSION + 1):
            raise ShardwrightError(f"{file} has format {record['version']}, from a later release; upgrade shardwright")
        return migrations.quantization_progress(record)


def own_samples(out: Path) -> list[np.ndarray]:
    """Reads those that an unfinished run calibrates on, if the model wrote them. Other hardware would write others."""
    with _reading(file := out / UNFINISHED / SAMPLES):
        return [np.array(ids, np.int64) for ids in json.loads(file.read_bytes())] if file.exists() else []


def verify(owner: output.Owner, settings: QuantizeOptions) -> bool:
    """Refuses an output folder that the run may not use. Returns whether it has an unfinished run to resume."""
    out = owner.path
    begun = (out / UNFINISHED / PROGRESS).exists()
    if begun and settings.resume:
        # Another job may have saved a model there since. Or this one published, and was killed before it tidied up.
        if not Rules.of_unfinished(out).overwrite and REPORT not in owner.ours():
            owner.verify_vacant()
        owner.overwrite = True
        return True
    if begun and not settings.overwrite:
        raise ShardwrightError(f"{out} holds an unfinished run; pass --resume to go on with it, or --overwrite")
    owner.verify_vacant()
    if settings.resume:
        log.info(f"{out} holds no unfinished run, so this one starts at the first block")
    return False


class Output:
    """The output folder of a quantization. `identity` is what a resumed run must match."""

    def __init__(self, path: Path, blocks: int, identity: dict[str, Any], rules: Rules) -> None:
        self.path, self._blocks, self._identity = path, blocks, json.loads(json.dumps(identity))
        self._work, self._rules = path / UNFINISHED, rules

    def file(self, index: int) -> Path:
        """Returns the path of a block's file. The one after the last block's holds all that is outside the blocks."""
        return self._work / f"model-{index + 1:05}-of-{self._blocks + 1:05}.safetensors"

    def finished(self, chats: bool) -> tuple[int, list[LayerReport], dict[str, float]]:
        """Checks the unfinished run against this one. Returns its count of blocks, their reports and their losses."""
        record = _progress(self._work / PROGRESS)
        with _reading(self._work / PROGRESS):
            changed = [key for key, value in self._identity.items() if record["run"][key] != value]
            if changed == ["samples"] and chats and record["labels"] < LABELS:
                log.warning("an earlier release began this run, and this one may render chats otherwise; it goes on")
            elif changed:
                raise ShardwrightError(
                    f"the unfinished run in {self.path} has other {' and '.join(changed)}; repeat its options, "
                    "or start again with --overwrite and no --resume"
                )
            done, layers = int(record["blocks"]), [LayerReport(**layer) for layer in record["layers"]]
            self._checksums = [record["checksums"][index] for index in range(done)]
        for index, checksum in enumerate(self._checksums):
            with _reading(self.file(index)):
                if output.checksum(self.file(index)) != checksum:
                    raise ValueError("its checksum differs")
        return done, layers, record["losses"]

    def begin(self, own: list[np.ndarray]) -> None:
        """Starts a new run, and deletes any unfinished one. It keeps the samples that the model wrote."""
        self._checksums = []
        self._clear()
        if own:
            with output.explained(self.path):
                self._work.mkdir(parents=True)
                durable.replace_text(self._work / SAMPLES, json.dumps([ids.tolist() for ids in own]))

    def _clear(self) -> None:
        with output.explained(self.path):
            durable.remove(self._work)

    def _write(self, index: int, tensors: dict[str, Tensor]) -> None:
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            save_file({key: x.cpu().contiguous() for key, x in tensors.items()}, self.file(index), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(brief(error)) from None
        self.file(index).chmod(self._work.stat().st_mode & 0o666)
        durable.sync(self.file(index))

    def add(self, index: int, tensors: dict[str, Tensor], layers: list[LayerReport], losses: dict[str, float]) -> None:
        """Writes a finished block, and then records it, so that a killed run goes on after it."""
        with output.explained(self.path):
            self._write(index, tensors)
            self._checksums.append(output.checksum(self.file(index)))
            record = {"version": VERSION, "run": self._identity, "blocks": index + 1, "checksums": self._checksums}
            record |= {"labels": LABELS, "losses": losses} | asdict(self._rules)
            durable.replace_text(self._work / PROGRESS, json.dumps(record | {"layers": list(map(vars, layers))}))

    def add_rest(self, tensors: dict[str, Tensor], carried: Mapping[str, files.Readable]) -> int:
        """Writes the tensors outside the blocks. Returns the size of all the files."""
        with output.explained(self.path):
            self._write(self._blocks, tensors)
            shutil.rmtree(self._work / "carried", ignore_errors=True)
            (self._work / "carried").mkdir()
            if carried:  # a draft head may be too large for memory
                with writing.Shards(self._work / "carried", len(carried)) as shards:
                    shards.copy(carried)
            return sum(file.stat().st_size for file in self._files())

    def _files(self) -> list[Path]:
        return [*map(self.file, range(self._blocks + 1)), *sorted(self._work.glob("carried/*.safetensors"))]

    def publish(
        self, model: Any, source: Path, dtype: torch.dtype, targets: Targets, report: Report, tokenizer: Any, card: Card
    ) -> None:
        """Publishes the finished blocks as a model, with its config, recipe and report."""
        scheme = Scheme(compressed.config(targets))
        with output.owning(self.path) as owner, owner.staged() as folder:
            places: dict[str, str] = {}
            for number, file in enumerate(parts := self._files(), 1):
                output.link(file, folder / (name := f"model-{number:05}-of-{len(parts):05}.safetensors"))
                with safe_open(file, "np") as opened:
                    places |= dict.fromkeys(opened.keys(), name)
            index = {"metadata": {"total_size": report.bytes_after}, "weight_map": places}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
            (folder / "recipe.yaml").write_text(recipes.text(targets.recipe))
            (folder / REPORT).write_text(json.dumps({"version": REPORT_VERSION} | asdict(report), indent=1))
            saving.describe(model, source, folder, dtype, tokenizer, scheme)
            card.write(folder)
        self._clear()
