"""Memory and time of loading, and a model run from disk."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks import harness
from shardwright.runtime.memory import usage

SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "vocab_size": 8192}
LARGE = {"hidden_size": 2048, "intermediate_size": 7168, "num_attention_heads": 16, "vocab_size": 32000}


def with_fully_shard(folder: str) -> Any:
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def with_distributed_config(folder: str) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(fsdp_size=dist.get_world_size())
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, distributed_config=config)


def with_ours(folder: str, layout: str = "fsdp", **options: Any) -> Any:
    return sw.load(folder, layout, "float32", **options)


WAYS: dict[str, Callable[[str], Any]] = {
    **{f"`{a}=4`": partial(with_ours, layout=a) for a in ("fsdp", "ulysses", "ring", "tp", "tpsp", "odysseus", "pp")},
    "`fsdp=4`, `broadcast=True`": partial(with_ours, broadcast=True),
    '`offload="cpu"`': partial(with_ours, offload="cpu"),
    "peer: `DistributedConfig(fsdp_size=4)`": with_distributed_config,
    "peer: `from_pretrained`, then `fully_shard`": with_fully_shard,
}


def peaks(folders: list[str]) -> dict[str, list[int]]:
    """On each rank. The first load of each kind is not counted, since it also imports code."""
    pids = [0] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    found: dict[str, list[int]] = {}
    for name, load in WAYS.items():
        for folder in (folders[0], *folders):
            usage.reset_peak(torch.device("cpu"))
            dist.barrier()
            with harness.watched(lambda: pids if dist.get_rank() == 0 else [], 0.01) as samples:
                dist.barrier()
                model = load(folder)
                dist.barrier()
            dist.barrier()
            del model
            found.setdefault(name, []).append(max(samples) - samples[0])
    return {name: values[1:] for name, values in found.items()}


def time_one(way: str, folder: str) -> None:
    """Under torchrun. Both sides have imported their code, and have a process group."""
    import transformers.distributed
    import transformers.models.llama.modeling_llama  # noqa: F401

    import shardwright.api  # noqa: F401

    def main() -> None:
        dist.barrier()
        began = time.perf_counter()
        model = {"ours": with_ours, "peer": with_distributed_config}[way](folder)
        seconds = {}
        for use, touch in (("read", torch.sum), ("written", torch.Tensor.neg_)):  # a mapped page comes when it is used
            for parameter in model.parameters():
                touch(parameter.detach().to_local().flatten()[::1024])
            dist.barrier()
            seconds[use] = time.perf_counter() - began
        if dist.get_rank() == 0:
            print(json.dumps(seconds))

    sw.launch(main)


def section(bench: harness.Bench) -> str:
    small, big, large = (str(bench.folder / name) for name in ("small", "big", "large"))
    sizes = [harness.random_model(Path(f), num_hidden_layers=n, **SIZES) for f, n in ((small, 4), (big, 20))]
    found = sw.launch(peaks, [small, big], ranks=4, device="cpu") or {}
    slopes = [[name, f"{(b - a) / (sizes[1] - sizes[0]):.2f}", f"{b / 1e9:.2f}"] for name, (a, b) in found.items()]

    times = []
    smol = harness.downloaded(harness.SMOL)
    for name, folder in (("SmolLM2-135M", smol), (f"Llama of {sizes[1] / 1e9:.1f} GB", big)):
        command = harness.torchrun(2, "-m", "benchmarks.loading")
        found = harness.in_turns(bench, [*command, "ours", folder], [*command, "peer", folder])
        for use in ("read", "written"):
            ours, peer = ([run.report[use] for run in runs] for runs in found)
            bench.headline(f"Loading {name}, until every page is {use}", "transformers", peer, ours)
            times.append(
                [name, use, harness.spread(ours, ".2f"), harness.spread(peer, ".2f"), harness.ratios(ours, peer)]
            )

    size = harness.random_model(Path(large), num_hidden_layers=15, **LARGE)
    options = ["--data", "random", "--samples", 2, "--length", 512, "--offload", "disk", "--device", "cpu"]
    disk = harness.run(harness.ours("eval", large, *options), 0.05)
    return f"""Four CPU ranks load two Llamas in float32, of {sizes[0] / 1e9:.2f} and {sizes[1] / 1e9:.2f} GB. Memory is the peak of the proportional set size (PSS), summed over the ranks and
sampled every 10 ms, above that of the idle ranks. The middle column is the slope between the two models: 1 means that the ranks together hold one copy of the weights.
transformers' `DistributedConfig` only memory-maps a float32 file, and those pages are not counted until they are used.

{harness.table(["setup", "bytes of memory per byte of weights", "GB for the larger model"], slopes)}

The next table times loading. Two new processes load a model from the page cache, under `fsdp=2` in float32. Then every memory page of the weights is read, as a forward pass
would, and written, as an optimizer would. SmolLM2 is stored in bfloat16, and the Llama in float32. The peer is transformers' `DistributedConfig(fsdp_size=2)`.
Our time includes the [probes](design.md#probes), the small test runs that decide whether a model can be split.

{harness.table(["model", "until every page is", "our seconds", "peer's seconds", "time ratio"], times)}

`eval --offload disk` runs a {size / 1e9:.1f} GB model on 512 tokens in {disk.peak / 1e9:.2f} GB of memory. That is the PSS summed over all its
processes, including Python and torch."""


if __name__ == "__main__":
    time_one(*sys.argv[1:])
