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
    return f"""These are counts on [the simulated accelerator](accelerators.md#the-simulated-accelerator), and no timings. The model has Llama-3-8B's proportions at a 64th
of its width, and {LAYERS} layers. Two ranks take a forward and a backward of {LENGTH} tokens each, in bfloat16 under ZeRO-3. Products, attention kernels and
collectives are left out. An operator counts as one kernel, and each of its tensors once. Neither side is compiled, or has kernels from the hub.

{harness.table(["on a rank", "ours", "transformers with `fully_shard`", "ratio"], rows)}"""
