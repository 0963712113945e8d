"""What a GPU would launch and move in a step besides its matmuls and attention, counted on tensors with no values."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from benchmarks import harness, shapes
from benchmarks.peers.counting import Counting, delta_rule
from shardwright.config.layout import Layout
from shardwright.families.mixers import recurrence
from shardwright.formats.encoding import Encoding
from shardwright.kernels import fused, loss
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.options import Options
from shardwright.parallel.parallelize import parallelize
from shardwright.plan.model import PlannedModel
from shardwright.runtime.comm import job
from shardwright.step import training
from shardwright.step.batch import Batch

RANKS, DEPTHS = 8, (4, 8)  # the counts are linear in the depth
MODELS = {"Llama-3-8B": (shapes.llama, 32, 8192), "Qwen3.5-35B-A3B": (shapes.qwen, 40, 32768)}
ENCODINGS = {
    "NF4": Encoding("nf4", 4096, 64, torch.bfloat16),
    "MXFP4": Encoding("fp4", 4096, 32, torch.float8_e8m0fnu),
    "FP8, with a scale for each row": Encoding("fp8", 4096, 4096, torch.bfloat16),
    "FP8, in blocks of 128": Encoding("fp8", 4096, 128, torch.float32),
}
Counts = dict[str, Counter[str]]


@contextmanager
def counted() -> Iterator[Counting]:
    counting = Counting(lambda x: x.is_meta)

    def launch(name: str, _: object, *args: Any, **constants: Any) -> None:
        counting.triton(fused.source(name), args, constants)

    with patch.object(fused, "launch", launch), counting:
        yield counting


def ours(folder: Path, length: int) -> Counts:
    with job.faking(0, RANKS, "cuda"):
        spec, _ = PlannedModel(Blueprint.read(folder)).build(torch.bfloat16)
        state = parallelize(spec, Options(layout=Layout(fsdp=RANKS), dtype=torch.bfloat16))
        for weight in state.params:
            weight.store(torch.empty(weight.local_shape, dtype=weight.codec.stored, device="meta"))
        with (
            patch.object(recurrence._Recurrence, "_is_fast_kernel", lambda *_: True),
            patch.object(modeling_qwen3_5_moe, "torch_chunk_gated_delta_rule", delta_rule),
            patch.object(loss, "worth_running", lambda parts, _: parts),
            counted() as counting,
        ):
            training.forward_backward(state, Batch.blank(1, length), local=True)
    return {"launches": counting.launches, "moved": counting.moved}


def at_depth(counts: list[Counts], layers: int) -> Counts:
    (few, more), times = counts, (layers - DEPTHS[0]) // (DEPTHS[1] - DEPTHS[0])
    return {
        kind: Counter({name: few[kind].get(name, 0) * (1 - times) + x * times for name, x in more[kind].items()})
        for kind in more
    }


def decoding(encoding: Encoding) -> float:
    rows = torch.empty(4096, encoding.width, dtype=torch.uint8, device="meta")
    out = rows.new_empty(len(rows), encoding.columns, dtype=torch.bfloat16)
    with job.faking(0, 1, "cuda"), counted() as counting:
        encoding.decode(rows, out)
    return counting.moved.total() / out.numel()


def section(bench: harness.Bench) -> str:
    kernels = f"{sys.prefix}/kernels"  # where `make bench` has put Triton and Liger
    sys.path.append(kernels)
    rows, largest = [], []
    for name, (config, layers, length) in MODELS.items():
        folders = [bench.folder / f"{name}-{depth}" for depth in DEPTHS]
        for depth, folder in zip(DEPTHS, folders, strict=True):
            config(depth).save_pretrained(folder)
        mine = at_depth([ours(folder, length) for folder in folders], layers)
        command = [sys.executable, harness.PEERS / "liger_count.py", RANKS, length, *folders]
        theirs = at_depth(harness.run(command, PYTHONPATH=kernels).report["counts"], layers)
        print(name, mine, theirs, sep="\n", file=sys.stderr)
        launches, moved = ([side[kind].total() for side in (mine, theirs)] for kind in ("launches", "moved"))
        sizes = *(f"{x / 1e9:,.0f}" for x in moved), f"{moved[0] / moved[1]:.2f}"
        rows.append([name, f"{length:,}", *(f"{x:,}" for x in launches), *sizes])
        most = ", ".join(f"`{key.removeprefix('aten::')}` {x / 1e9:,.0f}" for key, x in mine["moved"].most_common(6))
        largest.append(f"- {name}: {most}.")
    header = ["model", "tokens per GPU", "our launches", "peer's launches", "our GB", "peer's GB", "ratio of GB"]
    decoded = [[name, f"{decoding(encoding):.2f}"] for name, encoding in ENCODINGS.items()]
    return f"""This counts the kernel launches and the memory traffic of a forward and backward pass on one of {RANKS} GPUs, in bfloat16 under ZeRO-3, without gradient checkpointing.
Nothing is timed: both sides run their real code at the models' real shapes, on tensors that have no values. The peer is transformers with FSDP2 (`fully_shard`), Liger {version("liger-kernel")} and
`causal_conv1d`. Neither side is compiled.

Matmuls, attention, the delta rule and collectives are not counted, and neither are Liger's expert kernels that contain a matmul. Every other kernel reads each input once and writes each output once.
A matmul that adds to a matrix is counted as reading that matrix.

{harness.table(header, rows)}

Our largest items, in GB:

{chr(10).join(largest)}

Dequantizing a weight to bfloat16 takes one launch, and moves these bytes for each value. Two of them are the result.

{harness.table(["format", "bytes per value"], decoded)}"""
