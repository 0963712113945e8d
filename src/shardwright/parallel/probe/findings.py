"""Runs the probes that a layout needs, and refuses the layout if the model fails one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers.integrations import hub_kernels

from shardwright.errors import ShardwrightError, brief
from shardwright.parallel.adapters import plain
from shardwright.parallel.anatomy import Anatomy
from shardwright.parallel.layout import Layout
from shardwright.parallel.probe import miniature, tokens
from shardwright.parallel.probe.blocks import Blocks, Chain
from shardwright.parallel.probe.trial import Failed, Trial
from shardwright.parallel.regions import Region, features
from shardwright.runtime import seeds

T = TypeVar("T")


@dataclass
class Findings:
    unpackable: str | None = None  # why the model must run its own attention, on padded rows
    chain: Chain | None = None
    regions: list[Region] = field(default_factory=list)


@contextmanager
def _apart() -> Iterator[None]:
    """Keeps the probe out of the user's logs and random stream, and the user's modes out of the probe."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            seeds.seeded(0, torch.device("cpu")),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def _without_gpu_kernels() -> Iterator[None]:
    """Below 5.25, transformers calls `fla`, `causal_conv1d` or `mamba_ssm` wherever it is installed, even on the CPU.

    Its one switch to the plain torch functions is the question of whether a model is being exported.
    """
    is_exporting = getattr(hub_kernels, "is_torchdynamo_exporting", None)
    hub_kernels.is_torchdynamo_exporting = lambda: True
    try:
        yield
    finally:
        hub_kernels.is_torchdynamo_exporting = is_exporting


class _Prober:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._trials: dict[int, Trial] = {}

    def _trial(self, seed: int) -> Trial:
        failure: Exception = Failed("its config cannot be cut small")
        for kind, config in miniature.candidates(self._model) if seed not in self._trials else ():
            try:
                self._trials[seed] = Trial.of(miniature.build(kind, config, seed), seed)
                break
            except Exception as error:  # whatever the model's own code makes of a config that we cut
                failure = error
        if seed not in self._trials:
            raise (
                failure
                if isinstance(failure, Failed)
                else Failed(f"a narrow copy of it does not run ({brief(failure)})")
            )
        return self._trials[seed]

    def run(self, probe: Callable[[Trial], T]) -> T:
        """Rounding can tip a router's choice of expert, so a mismatch counts only if it repeats with other weights."""
        try:
            try:
                return probe(self._trial(0))
            except Failed:
                return probe(self._trial(1))
        except Failed:
            raise
        except ShardwrightError as error:
            raise Failed(str(error)) from None
        except Exception as error:  # the model's own code, meeting what it was not written for
            raise Failed(f"it fails when we run it that way ({brief(error)})") from error


_known: dict[tuple[object, ...], Findings] = {}


def examine(anatomy: Anatomy, layout: Layout, chain: bool = False) -> Findings:
    """With `chain`, the model's blocks must be separable whatever the layout."""
    kinds = tuple(degree > 1 for degree in (layout.ranks, layout.sequence, layout.tp, layout.tpsp, layout.odysseus))
    chain = chain or layout.pp * layout.tensor > 1
    key = type(anatomy.model), anatomy.model.config.to_json_string(use_diff=False), kinds, chain
    if key not in _known:
        _known[key] = _examine(anatomy, layout, chain)
    return _known[key]


def _examine(anatomy: Anatomy, layout: Layout, chain: bool) -> Findings:
    prober, findings = _Prober(anatomy.model), Findings()
    text = anatomy.config
    if layout.ranks > 1 and any(getattr(text, name, None) for name in ("layerdrop", "decoder_layerdrop")):
        raise ShardwrightError("layerdrop would make ranks skip different layers; set it to 0 in the config")

    @contextmanager
    def needed_for(purpose: str, way_out: str) -> Iterator[None]:
        try:
            yield
        except Failed as reason:
            raise ShardwrightError(
                f"{anatomy.family} cannot {purpose} exactly, because {reason}; {way_out}"
            ) from reason

    with _apart(), _without_gpu_kernels():
        with needed_for("be run", "use plain transformers for this model"):
            if not isinstance(plain(anatomy.head), nn.Linear):
                raise Failed("its head is not a linear layer")
            prober.run(tokens.verify_loss)
            try:
                prober.run(tokens.verify_packing)
            except Failed as reason:
                findings.unpackable = str(reason)
                prober.run(tokens.verify_padding)
        with needed_for(f"have its sequence split by {layout}", "use ddp or fsdp"):
            if findings.unpackable and layout.sequence * layout.between_blocks > 1:
                raise Failed(findings.unpackable)
        if chain:
            way_out = "use ddp or fsdp" if findings.unpackable else "use fsdp, ulysses or ring"
            with needed_for(f"have its layers split by {layout}", way_out):
                prober.run(
                    lambda trial: _examine_blocks(anatomy, Blocks(trial, not findings.unpackable), layout, findings)
                )
    return findings


def _examine_blocks(anatomy: Anatomy, blocks: Blocks, layout: Layout, findings: Findings) -> None:
    findings.chain, findings.regions = blocks.chain(), []
    if layout.tensor == 1:
        return
    embedding = anatomy.embedding
    if not isinstance(embedding, nn.Embedding) or embedding.num_embeddings != features(anatomy.head)[1]:
        raise Failed("its embedding and its head do not share one vocabulary")
    for name in anatomy.blocks:
        found = blocks.regions(name)
        if layout.between_blocks > 1:
            blocks.verify_token_split(name, [r for r in found if r.attention or layout.odysseus == 1])
        findings.regions += found
    if not findings.regions:
        raise Failed("it has no column and row layers that we can tell apart")
