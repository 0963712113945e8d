"""Each strategy's collectives, bytes and arithmetic against the formulas in docs/layouts.md."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from shardwright.runtime.comm import collectives
from tests.support import tiny

N, LAYERS, T, C, H, G, D, M, V = 2, 4, 64, 32, 4, 2, 8, 48, 132
SIZES = {"num_hidden_layers": LAYERS, "hidden_size": C, "num_attention_heads": H, "num_key_value_heads": G}
SIZES |= {"intermediate_size": M, "vocab_size": V, "sliding_window": None}
MLP = 3 * C * M
BLOCK = 2 * C * (H + G) * D + MLP + 2 * C
ALL, FLAGS = LAYERS * BLOCK + 2 * V * C + C, 12 * LAYERS + 4 + 4
PART, LABELS, UNITS = (N - 1) / N, T - 2, LAYERS + 2
# By kind: (calls, float32 values sent). The loss is one more all-reduce, of one value.
# A reduction has a flag a tensor, padded to a multiple of four.
HEAD = {"all_gather": (1, 3 * LABELS * (N - 1)), "all_reduce": (2, 2 * PART * (T + LABELS) * C)}
NORMS = {"all_reduce": (LAYERS, 2 * PART * LAYERS * (2 * C + 4))}
ENDS = {"all_gather": (2, 2 * PART * T * C)}
DDP = {"all_reduce": (UNITS, 2 * PART * (ALL + FLAGS))}
ZERO2 = {"all_gather": (UNITS, PART * ALL), "reduce_scatter": (UNITS, PART * ALL + (N - 1) * FLAGS)}


def sequence_pairs(regions):
    return dict.fromkeys(["all_gather", "reduce_scatter"], (2 * regions * LAYERS, 2 * regions * LAYERS * PART * T * C))


FORMULAS = {
    ("ddp", 3): [DDP],
    ("fsdp", 0): [DDP],
    ("fsdp", 2): [ZERO2],
    ("fsdp", 3): [ZERO2, {"all_gather": (LAYERS, PART * LAYERS * BLOCK)}],
    ("ulysses", 0): [DDP, {"all_to_all": (4 * LAYERS, 2 * LAYERS * PART * T / N * (2 * H + 2 * G) * D)}],
    ("ring", 0): [DDP, {"send": (3 * LAYERS * (N - 1), 3 * LAYERS * (N - 1) * T / N * 2 * G * D)}],
    ("tp", 3): [HEAD, {"all_reduce": (4 * LAYERS, 4 * LAYERS * 2 * PART * T * C)}],
    ("tpsp", 3): [HEAD, NORMS, ENDS, sequence_pairs(2)],
    ("odysseus", 0): [HEAD, NORMS, ENDS, sequence_pairs(1), {"all_reduce": (0, 2 * PART * LAYERS * (MLP + 4))}],
    ("odysseus", 3): [
        *(HEAD, NORMS, ENDS, sequence_pairs(1)),
        {
            "all_gather": (2 * LAYERS, 2 * PART * LAYERS * MLP),
            "reduce_scatter": (LAYERS, LAYERS * (PART * MLP + 4 * (N - 1))),
        },
    ],
    ("pp", 3): [{"send": (2, T * C)}],
}


class Wire(TorchDispatchMode):
    """Counts what torch is asked to send, whatever we say that we sent."""

    sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = str(func)
        if name.startswith("c10d.send"):
            self.sent += sum(x.nbytes for x in args[0])
        elif name.startswith("c10d.allreduce"):
            self.sent += 2 * PART * sum(x.nbytes for x in args[0])
        elif name.startswith("c10d.alltoall"):
            self.sent += PART * args[1].nbytes
        elif name.startswith("c10d.") and not name.startswith("c10d.recv"):
            assert args[1][0].dtype == torch.uint8, name  # the host-side agreement on the batch
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("layout", "zero"), FORMULAS)
def test_collectives_and_bytes_follow_the_formula(on_ranks, folder_of, layout, zero):
    def main(folder):
        model = sw.load(folder, layout, "float32", zero=zero)
        calls, sent = collectives.calls.copy(), collectives.bytes_sent.copy()
        with Wire() as wire:
            sw.forward_backward(model, tiny.plain(2, T // 2))
        return collectives.calls - calls, collectives.bytes_sent - sent, wire.sent

    expected_calls, expected_bytes = Counter(all_reduce=1), Counter(all_reduce=4)
    for term in FORMULAS[layout, zero]:
        for kind, (count, values) in term.items():
            expected_calls[kind] += count
            expected_bytes[kind] += 4 * values
    for calls, sent, wire in on_ranks(N, main, folder_of("mistral", **SIZES)):
        assert dict(calls) == dict(expected_calls)
        assert dict(sent) == dict(expected_bytes)
        assert wire == expected_bytes.total()


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "ulysses", "ring", "tp", "tpsp", "odysseus", "pp"])
@pytest.mark.sample(2)
def test_the_ranks_share_the_arithmetic_rather_than_repeat_it(on_ranks, folder_of, layout):
    def main(folder, layout):
        model = sw.load(folder, layout, "float32")
        with FlopCounterMode(display=False) as counter:
            sw.forward_backward(model, tiny.plain(2, 256))
        return counter.get_total_flops()

    # A soft cap makes attention run as matrix products, which the counter sees.
    folder = folder_of("gemma2", **SIZES | {"sliding_window": 512, "layer_types": None})
    alone, shared = main(folder, "fsdp"), on_ranks(N, main, folder, layout)
    assert max(shared) <= 0.55 * alone


def test_heads_that_do_not_divide_cost_one_more_exchange_a_projection(on_ranks, folder_of):
    def main(folder):
        model, before = sw.load(folder, "tp", "float32"), collectives.calls["all_to_all"]
        sw.forward_backward(model, tiny.plain())
        return collectives.calls["all_to_all"] - before

    assert on_ranks(2, main, folder_of()) == [3 * 4 * 2] * 2  # layers, projections, directions
