"""Runs the probes, and remembers their verdicts for each class and config."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from shardwright.errors import ShardwrightError, brief
from shardwright.families import internals
from shardwright.families.mixers.gathered import Gathering
from shardwright.families.peft import plain
from shardwright.families.probe import miniature, tokens
from shardwright.families.probe.blocks import Blocks, Chain
from shardwright.families.probe.trial import Failed, Trial
from shardwright.families.spec import ModelSpec
from shardwright.runtime import seeds

T = TypeVar("T")
_known: dict[tuple[object, ...], Any] = {}


@dataclass(frozen=True)
class PackingVerdict:
    """Whether documents can share a row, and the row be split, because tokens meet only in functions that we know."""

    obstacle: str | None = None  # why the model must run its own attention, on padded rows
    layers: frozenset[str] = frozenset()  # the blocks that are at fault
    mixes: dict[str, int] = field(default_factory=dict)  # how many convolutions and scans each block has
    gathering: Gathering | None = None  # what makes up for those blocks, where the sequence is split


@contextmanager
def needed_for(spec: ModelSpec, purpose: str, way_out: str) -> Iterator[None]:
    """Turns a failed probe into a refusal."""
    try:
        yield
    except Failed as reason:
        raise ShardwrightError(f"{spec.family} cannot {purpose} exactly, because {reason}; {way_out}") from reason


def probe_packing(spec: ModelSpec, split: bool = False) -> PackingVerdict:
    """Finds whether the model's documents can be packed into one row.

    It refuses a model whose loss we cannot compute. With `split`, an obstacle raises `Failed`.
    """
    with needed_for(spec, "be run", "use plain transformers for this model"):
        if not isinstance(plain(spec.head), nn.Linear):
            raise Failed("its head is not a linear layer")
        packing = probed(spec, "packing", _packing)
    return probed(spec, "gathering", _gathering) if split and packing.obstacle else packing


def _gathering(trial: Trial) -> PackingVerdict:
    plan = tokens.least_gathering(trial)
    return PackingVerdict(mixes=tokens.verify_packing(trial, plan), gathering=plan)


def _packing(trial: Trial) -> PackingVerdict:
    tokens.verify_loss(trial)
    try:
        with as_failure():
            return PackingVerdict(mixes=tokens.verify_packing(trial))
    except Failed as reason:
        tokens.verify_padding(trial)
        return PackingVerdict(str(reason), tokens.unpackable_layers(trial))


def probe_chain(spec: ModelSpec, regions: bool = False, gathering: tuple[str, ...] = (), split: bool = False) -> Chain:
    """Raises `Failed` unless the blocks form a chain. With `regions`, it finds those of each block.

    `gathering` names the kinds of region ("attention", "mlp") outside which a rank is to hold only some tokens.
    """
    packing = probe_packing(spec, split)
    return probed(spec, ("chain", regions, gathering, packing.gathering), partial(_chain, packing, regions, gathering))


def probe_sharing_chain(spec: ModelSpec) -> Chain:
    """Does what `probe_chain` does, but lets blocks share their arguments, as Gemma 4's do their keys and values."""
    packing = probe_packing(spec)
    way = not packing.obstacle, packing.gathering
    return probed(spec, ("sharing chain", packing.gathering), lambda trial: Blocks(trial, *way).chain(may_share=True))


def _chain(packing: PackingVerdict, regions: bool, gathering: tuple[str, ...], trial: Trial) -> Chain:
    blocks = Blocks(trial, not packing.obstacle, packing.gathering)
    chain, found = blocks.chain(), []
    if not regions:
        return chain
    for name in trial.spec.blocks:
        # Where the tensor axis splits tokens, these take their share of the work by themselves.
        apart = [m.name for m in trial.spec.layers[name].mixers if gathering and m.kind in ("recurrent", "convolution")]
        apart += [module for module, block in (packing.gathering or Gathering()).modules if block == name]
        found += (own := blocks.regions(name, apart))
        if gathering:
            entered = [region for region in own if ("attention" if region.attention else "mlp") in gathering]
            blocks.verify_token_split(name, entered, list(dict.fromkeys(apart)))
    if not found and not (gathering and any(packing.mixes.values())):
        raise Failed("we cannot tell which of its linear layers to split by columns and which by rows")
    return replace(chain, regions=tuple(found))


def probed(spec: ModelSpec, question: object, probe: Callable[[Trial], T]) -> T:
    """Runs a probe on a miniature of the model, once for each class, config and question.

    Rounding can tip a router's choice of expert, so a failure counts only if it repeats with other weights.
    """
    # A miniature is in float32, whatever the model's type.
    key = type(spec.model), re.sub(r'"dtype": .*', "", spec.model.config.to_json_string(use_diff=False)), question
    if key not in _known:
        with _apart():
            verdict = _attempt(spec, probe, seed=0)
            if isinstance(verdict, Failed) or getattr(verdict, "obstacle", None):
                again = _attempt(spec, probe, seed=1)
                if not isinstance(again, Failed):
                    verdict = again
                elif isinstance(verdict, Failed):
                    raise again
        _known[key] = verdict
    return _known[key]


def _attempt(spec: ModelSpec, probe: Callable[[Trial], T], seed: int) -> T | Failed:
    try:
        with as_failure():
            return probe(_trial(spec.model, seed))
    except Failed as failure:
        return failure


def _trial(model: Any, seed: int) -> Trial:
    failure = Failed("its config cannot be cut small")
    for kind, config in miniature.candidates(model):
        try:
            return Trial.of(miniature.build(kind, config, seed), seed)
        except Failed as error:
            failure = error
        except Exception as error:  # whatever the model's own code makes of a config that we cut
            failure = Failed(f"a narrow copy of it does not run ({brief(error)})")
    raise failure


@contextmanager
def as_failure() -> Iterator[None]:
    """Turns whatever a probe raises into `Failed`."""
    try:
        yield
    except Failed:
        raise
    except ShardwrightError as error:
        raise Failed(str(error)) from None
    except Exception as error:  # the model's own code, meeting what it was not written for
        raise Failed(f"a miniature of it fails when it is run that way ({brief(error)})") from error


@contextmanager
def _apart() -> Iterator[None]:
    """Keeps the probe out of the user's logs and random stream, and the user's modes out of the probe."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            seeds.seeded(0, torch.device("cpu")),
            internals.without_gpu_kernels(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
