from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch

import shardwright as sw
from shardwright.parallel.activation import tiling
from tests.support import oracle, tiny
from tests.support.equal import assert_step

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]
WIDTH = tiny.config().hidden_size  # with a row on each of two ranks, the first length equals it


def graphs_made(folder, layout, backend, lengths, **options):
    """How many graphs there are after the step at each length, which must be equal."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    with patch("torch.compile", partial(torch.compile, backend=backend)):
        model = sw.load(folder, layout, "float32", compile=True, **options)
    plain, found = oracle.load(folder), []
    with patch.dict(tiling.TILE_LIMITS, cpu=(1, 4)) if options else nullcontext():
        for length in lengths:
            assert_step(model, plain, tiny.packed(((5, length - 5), (length - 3, 3))))
            found.append(counters["stats"]["unique_graphs"])
    return found


@pytest.mark.parametrize(("family", "layout"), [("llama", "fsdp"), ("qwen3_5_text", "ring")])
def test_inductors_code_is_equal_and_takes_any_length(on_ranks, folder_of, family, layout):
    def main(folder):
        first, *later = graphs_made(folder, layout, "inductor", (WIDTH, 38, 26))
        assert first and later == [first, first]

    on_ranks(2, main, folder_of(family))


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("llama", "ring", {"grad_checkpoint": True}),
        ("llama", "ring", {"activation_offload": "disk"}),
        ("llama", "tpsp", {"grad_checkpoint": True}),
        ("qwen3_moe", "ep", {}),
    ],
)
def test_like_blocks_share_their_graphs(on_ranks, folder_of, family, layout, options):
    def main(*folders):
        shallow, deep = (graphs_made(folder, layout, "aot_eager", (22,), **options) for folder in folders)
        assert shallow == deep != [0]

    on_ranks(2, main, *(folder_of(family, num_hidden_layers=count) for count in (3, 5)))
