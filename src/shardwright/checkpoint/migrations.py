"""Reads what earlier releases stored, so that the rest of the code knows only today's formats.

tests/stored has a sample of each released format.
"""

import math
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from shardwright.config.train import PLACEMENT, RANDOM_STEPS, TrainOptions
from shardwright.data.rows import LABELS
from shardwright.data.sequences import Tokenized
from shardwright.families import towers
from shardwright.runtime import model_files, output

Record = dict[str, Any]


def checkpoint_record(record: Record) -> Record:
    """Adds the keys that an early checkpoint's `state.json` lacks."""
    return {"base": {}, "ties": {}} | record | {"history": {"serial": 0} | record.get("history", {})}


def tensor_naming(stored: Collection[str], has_towers: bool) -> Callable[[str], str]:
    """Returns the function from a tensor's name in the model to its name in a checkpoint with the tensors `stored`.

    The first release loaded some vision-language models without their towers, under shorter names.
    """
    is_shorter = has_towers and all(towers.text_only_name(name) == name for name in stored)
    return towers.text_only_name if is_shorter else str


def replaced_checkpoint(path: Path) -> Path:
    """Returns where earlier releases moved the checkpoint `path` while they replaced it."""
    return path.with_name(f".{path.name}.replaced")


def recover_checkpoints(parent: Path, pattern: str) -> None:
    """Cleans up after an earlier release that was killed as it wrote a checkpoint whose name matches `pattern`."""
    for old in parent.glob(f".{pattern}.replaced"):
        if not (path := parent / old.name[1:].removesuffix(".replaced")).exists():
            old.rename(path)
    for left in (*parent.glob(f".{pattern}.partial"), *parent.glob(f".{pattern}.replaced")):
        shutil.rmtree(left, ignore_errors=True)


def best_model_folders(checkpoint: Path) -> list[Path]:
    """Lists where the best model may be if the checkpoint has no copy: hidden beside it, or published there."""
    return [checkpoint.parent / ".best", checkpoint.parent]


def has_model_without_manifest(out: Path) -> bool:
    """Tells whether a run's folder has weights and no `.shardwright.json`, as the first release left it."""
    return not (out / output.MANIFEST).exists() and any(model_files.is_weights(file.name) for file in out.iterdir())


def run_options(saved: Record) -> Record:
    """Brings an `options.yaml` to today's form, with the defaults of the options that were added after it."""
    defaults = {name: one.default for name, one in TrainOptions.declared().items()}
    return defaults | TrainOptions.readable(saved)


def train_state(record: Record, saved: Record) -> Record:
    """Upgrades the state that `train` keeps in a checkpoint. `saved` is the `options.yaml` beside that checkpoint.

    Earlier releases kept the layout, the memory options and `--merge` only in that file.
    """
    beside = {name: saved[name] for name in ("merge", *PLACEMENT) if name in saved}
    options = {"objective": "sft", "optimizer": "adamw"} | beside | record.get("options", {})
    return {"labels": 1, "packing": "next fit"} | record | {"options": TrainOptions.readable(options)}


def planned_steps(options: Record, sequences: int | None) -> int:
    """Infers the length of a run's schedule where its checkpoint does not record it. Random data has no `sequences`."""
    if options["steps"] or sequences is None:
        return int(options["steps"] or RANDOM_STEPS)
    return math.ceil(math.ceil((options["epochs"] or 1) * sequences) / options["batch_size"])


def may_be_relabelled(options: Record, labels: int, now: TrainOptions, sources: list[Tokenized]) -> bool:
    """Tells whether a run's data may be the same as before, and only labelled by later rules than version `labels`.

    Plain text is read as it always was.
    """
    is_same = [Path(name).name for name in options.get("data", ())] == [Path(one.name).name for one in sources]
    is_same &= now.chat_template == options.get("chat_template")
    return labels < LABELS and is_same and not all(one.cached.is_text for one in sources)


def trainer_batches(trainer: Any, checkpoint: Path, data_ranks: int) -> int:
    """Infers a step's batches, over all data ranks, for a checkpoint of `sw.Trainer` that does not record them.

    `gradient_accumulation_steps` then counted the batches of all data ranks. The script may have been upgraded since,
    or not. The checkpoint's steps in an epoch tell which.
    """
    state = transformers.TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
    now, loader = trainer.args.gradient_accumulation_steps, trainer.get_train_dataloader()
    then = now // data_ranks
    with suppress(TypeError, ZeroDivisionError):  # the data may have no length
        return min((then, now), key=lambda n: abs(math.ceil(len(loader) / n) - state.global_step / state.epoch))
    return then


def quantization_progress(record: Record) -> Record:
    """Upgrades an unfinished quantization's `progress.json` from version 1 or 2.

    The defaults are what those releases did: the first left towers out, and both quantized layers whether or not a
    server's kernels fit them.
    """
    if record["version"] == 1:
        record["run"]["settings"] = _recipe_of_version_1(**record["run"]["settings"])
    return {"overwrite": True, "as_published": False, "for_servers": False, "labels": 1, "losses": {}} | record


def _recipe_of_version_1(bits: int, symmetric: bool, group_size: int | str | None, **group: Any) -> Record:
    """Its settings were those of one group of integer weights."""
    strategy, size = ("channel", None) if isinstance(group_size, str) else ("group", group_size)
    weights = {"bits": bits, "floating": False, "symmetric": symmetric, "strategy": strategy, "size": size}
    weights |= {"height": 1, "dynamic": False, "exponents": False}
    return {"groups": [group | {"weights": weights, "inputs": None}], "smoothing": [], "kv_cache": None}
