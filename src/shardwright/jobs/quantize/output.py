"""The result on disk: a file for each block as it is finished, and a record from which a killed run goes on.

Until all is done they are in `.quantizing` inside the output folder. Only rank 0 uses this.
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardwright.data.rows import LABELS
from shardwright.errors import ShardwrightError, brief
from shardwright.formats.rounding import Rounding
from shardwright.jobs.quantize import compressed
from shardwright.jobs.quantize import recipe as recipes
from shardwright.jobs.quantize.settings import Group, LayerReport, Recipe, Report, Settings
from shardwright.jobs.quantize.targets import Targets
from shardwright.models import saving
from shardwright.runtime import durable, output
from shardwright.runtime.logs import log
from shardwright.weights import files, writing

VERSION = 3
REPORT_VERSION = 1
REPORT = "quantization_report.json"


@dataclass(frozen=True)
class Rules:
    """How a run began. An unfinished one goes on by the rules that wrote its first blocks."""

    overwrite: bool  # it may replace a model that is in the folder
    as_published: bool = True  # the first release left out what text does not pass through
    for_servers: bool = True  # before version 3, layers were quantized whether or not a server's kernels fit them

    @classmethod
    def of_unfinished(cls, out: Path) -> "Rules":
        record: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError, RecursionError):  # `Output.finished` reports the damage
            record = dict(json.loads((out / ".quantizing" / "progress.json").read_bytes()))
        return cls(
            bool(record.get("overwrite", True)), bool(record.get("as_published")), bool(record.get("for_servers"))
        )


def verify(owner: output.Owner, settings: Settings) -> bool:
    """Whether there is a run to continue."""
    out = owner.path
    begun = (out / ".quantizing" / "progress.json").exists()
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


def _from_version_1(bits: int, symmetric: bool, group_size: int | str, **rest: Any) -> Any:
    """Its settings were those of one group of integer weights."""
    group = Group(weights=Rounding(bits, symmetric=symmetric), **rest).sized(group_size)
    return json.loads(json.dumps(asdict(Recipe((group,)))))


class Output:
    def __init__(self, path: Path, blocks: int, identity: dict[str, Any], rules: Rules) -> None:
        self.path, self._blocks, self._identity = path, blocks, json.loads(json.dumps(identity))
        self._work, self._rules = path / ".quantizing", rules

    def file(self, index: int) -> Path:
        """The one after the last block's holds all that is outside the blocks."""
        return self._work / f"model-{index + 1:05}-of-{self._blocks + 1:05}.safetensors"

    def finished(self, chats: bool) -> tuple[int, list[LayerReport]]:
        """How many blocks an earlier run has done, and their reports."""
        file = self._work / "progress.json"
        try:
            record = json.loads(file.read_bytes())
            if record["version"] == 1:
                record["run"]["settings"] = _from_version_1(**record["run"]["settings"])
            elif record["version"] not in (2, VERSION):
                raise ShardwrightError(
                    f"{file} has format {record['version']}, from a later release; upgrade shardwright"
                )
            changed = [key for key, value in self._identity.items() if record["run"][key] != value]
            if changed == ["samples"] and chats and record.get("labels", 1) < LABELS:
                log.warning("an earlier release began this run, and this one may render chats otherwise; it goes on")
            elif changed:
                raise ShardwrightError(
                    f"the unfinished run in {self.path} has other {' and '.join(changed)}; repeat its options, "
                    "or start again with --overwrite and no --resume"
                )
            done, layers = int(record["blocks"]), [LayerReport(**layer) for layer in record["layers"]]
            for index in range(done):
                file = self.file(index)
                if output.checksum(file) != record["checksums"][index]:
                    raise ValueError("its checksum differs")
        except (OSError, ValueError, KeyError, TypeError, IndexError, RecursionError) as error:
            raise ShardwrightError(f"{file} is damaged ({brief(error)}); start again with --overwrite") from None
        self._checksums = record["checksums"]
        return done, layers

    def begin(self) -> None:
        self._checksums = []
        shutil.rmtree(self._work, ignore_errors=True)

    def _write(self, index: int, tensors: dict[str, Tensor]) -> None:
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            save_file({key: x.cpu().contiguous() for key, x in tensors.items()}, self.file(index), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(brief(error)) from None
        self.file(index).chmod(self._work.stat().st_mode & 0o666)
        durable.sync(self.file(index))

    def add(self, index: int, tensors: dict[str, Tensor], layers: list[LayerReport]) -> None:
        with output.explained(self.path):
            self._write(index, tensors)
            self._checksums.append(output.checksum(self.file(index)))
            record = {"version": VERSION, "run": self._identity, "blocks": index + 1, "checksums": self._checksums}
            record |= {"labels": LABELS} | asdict(self._rules)
            durable.replace_text(self._work / "progress.json", json.dumps(record | {"layers": list(map(vars, layers))}))

    def add_rest(self, tensors: dict[str, Tensor], carried: Mapping[str, files.Readable]) -> int:
        """Returns the size of all the files."""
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
        self, model: Any, source: Path, dtype: torch.dtype, targets: Targets, report: Report, tokenizer: Any
    ) -> None:
        model.config.quantization_config = compressed.config(targets)
        if not targets.dense and any(how.endswith("fp4-pack-quantized") for how in targets.storages.values()):
            dtype = torch.bfloat16  # compressed-tensors decodes 4-bit floats to it, and a forward in any other fails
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
            saving.describe(model, source, folder, dtype, tokenizer)
        shutil.rmtree(self._work)
