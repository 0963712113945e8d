import math
from itertools import product

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import shardwright as sw
from shardwright.maps.search.search import Search
from shardwright.runtime import hardware
from tests.support import modules, tiny
from tests.support.modules import Block, Stack, assert_mapped_equal

R = Replicate()


def on_meta(width, inner, rows, depth=2):
    with torch.device("meta"):
        return Stack(width, inner, depth), torch.empty(rows, width)


def cluster(**changes):
    return {"like": "h100", "ranks_per_host": 2} | changes


@pytest.mark.parametrize(("inner", "rows"), [(4096, 64), (64, 65536), (1024, 1024)])
def test_on_a_small_graph_it_equals_brute_force(inner, rows):
    with torch.device("meta"):
        module, x = Block(512, inner), torch.empty(rows, 512)
    program = Search(module, x, np.arange(2), hardware.read("a100")).program()
    totals = np.array([program.total(list(ways)) for ways in product(*(range(len(own)) for own in program.own))])
    totals = totals[np.isfinite(totals[:, 0])]
    for memory in (math.inf, 1.05 * totals[:, 1].min()):
        chosen, gap = program.solve(memory, 10)
        assert program.total(chosen)[0] == pytest.approx(totals[totals[:, 1] <= memory, 0].min(), rel=1e-6)
        assert gap < 1e-5
    assert program.solve(0.99 * totals[:, 1].min(), 10) is None


def test_a_wide_mlp_goes_column_then_row_and_a_large_batch_by_data():
    wide = sw.autoshard(*on_meta(1024, 32768, 256), [4], hardware="h100")
    assert (wide.parameters["layers.*.up.weight"], wide.parameters["layers.*.down.weight"]) == (
        (Shard(0),),
        (Shard(1),),
    )
    long = sw.autoshard(*on_meta(256, 512, 1 << 18), [4], hardware="h100")
    assert long.outputs.get("layers.*.down", (Shard(0),)) == (Shard(0),)
    assert long.prediction["bytes_sent"]["all_gather"] < 1.01 * (1 << 18) * 256 * 4 * 3 / 4  # the output, and no more
    assert long.inputs


def test_the_chattier_way_takes_the_faster_axis_and_tight_memory_shards_more():
    problem = (*on_meta(1024, 16384, 256), (2, 2))
    inner = sw.autoshard(
        *problem, hardware=cluster(bandwidth_within=400e9, bandwidth_between=1e8, latency_between=5e-6)
    )
    outer = sw.autoshard(
        *problem, hardware=cluster(bandwidth_within=1e8, bandwidth_between=400e9, latency_between=5e-6)
    )
    assert (inner.parameters["layers.*.up.weight"], outer.parameters["layers.*.up.weight"]) == (
        (R, Shard(0)),
        (Shard(0), R),
    )
    limit = 0.7 * inner.prediction["peak_memory_bytes"]
    tight = sw.autoshard(*problem, hardware=cluster(bandwidth_within=400e9, bandwidth_between=1e8), memory=int(limit))
    assert R not in tight.parameters["layers.*.up.weight"]
    assert tight.prediction["peak_memory_bytes"] <= limit
    with pytest.raises(sw.ShardwrightError, match="the smallest needs"):
        sw.autoshard(*problem, hardware="h100", memory="1MB")


def test_repeated_blocks_are_solved_once():
    sizes = [len(Search(*on_meta(8, 16, 4, depth), np.arange(2), hardware.read("h100")).ways) for depth in (3, 9)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
@pytest.mark.parametrize(("rows", "length"), [(16, 32), (2, 4), (1, 6)])
@pytest.mark.sample(1)
def test_a_found_map_is_equal_and_sends_what_was_predicted(on_ranks, family, rows, length):
    module, inputs = modules.transformer(family), {"input_ids": tiny.ids(rows, length)}
    slow = cluster(
        flops_float32=1e9,
        memory_bandwidth=1e9,
        bandwidth_within=4e9,
        bandwidth_between=1e9,
        latency_within=0,
        latency_between=0,
    )
    found = sw.autoshard(module, inputs, (2, 2), hardware=slow)
    assert found.prediction["bytes_sent"]
    assert on_ranks(4, assert_mapped_equal, module, inputs, found, (2, 2)) == [found.prediction["bytes_sent"]] * 4
