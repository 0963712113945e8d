"""What a GPU would launch and move in a step besides its products, counted on the simulated accelerator."""

import sys
from contextlib import closing

from benchmarks import harness
from tests import simulated
from tests.simulated import build
from tests.support import overhead
from tests.support.pool import Pools

LAYERS, LENGTH = 8, 256


def section(bench: harness.Bench) -> str:
    harness.random_model(bench.folder, **overhead.SIZES, num_hidden_layers=LAYERS, vocab_size=2004)
    sys.path.append(str(build.folder()))
    with closing(Pools(simulated.NAME, build.environment())) as pools:
        ours, peer = (pools(2, overhead.of_step, bench.folder, way, LENGTH)[0] for way in ("ours", "fully_shard"))
    print(ours, peer, sep="\n", file=sys.stderr)
    rows = [
        ["kernels", f"{ours.kernels:,}", f"{peer.kernels:,}", f"{ours.kernels / peer.kernels:.2f}"],
        ["MB read and written", f"{ours.bytes / 1e6:.1f}", f"{peer.bytes / 1e6:.1f}", f"{ours.bytes / peer.bytes:.2f}"],
    ]
    return f"""This counts the kernel launches and the memory traffic of a step on [the simulated accelerator](accelerators.md#the-simulated-accelerator). Nothing is timed. The model has
Llama-3-8B's proportions at 1/64 of its width, with {LAYERS} layers. Two ranks run a forward and backward pass on {LENGTH} tokens each, in bfloat16 under ZeRO-3. Matmuls, attention kernels and
collectives are not counted. Each other operator counts as one kernel that reads or writes each of its tensors once. Neither side is compiled, or uses kernels from the Hub.

{harness.table(["on a rank", "ours", "transformers with `fully_shard`", "ratio"], rows)}"""
