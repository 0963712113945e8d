import pytest
import torch

import shardwright as sw
from shardwright.config.layout import Layout
from shardwright.families.spec import ModelSpec
from shardwright.parallel.options import Options
from shardwright.parallel.parallelize import parallelize
from shardwright.parallel.param import shard_dim
from shardwright.runtime.comm import job
from tests.support import oracle, tiny
from tests.support.equal import assert_close, assert_step


@pytest.mark.parametrize(
    ("shape", "ranks", "dim"),
    [
        ((8, 28672, 4096), 64, 1),
        ((8, 28672, 4096), 8, 0),
        ((50257, 768), 64, 0),
        ((3, 5), 4, 0),
        ((1, 7), 2, 1),
        ((), 2, 0),
    ],
)
def test_zero_shards_the_first_dim_that_divides_well(shape, ranks, dim):
    assert shard_dim(shape, ranks) == dim


def test_eight_experts_spread_evenly_over_64_ranks():
    model, held = tiny.model("mixtral", num_local_experts=8, hidden_size=64, intermediate_size=128), set()
    for rank in (0, 9, 63):
        with job.faking(rank, 64, "cuda"), torch.device("meta"):
            blank = type(model)(model.config)
        with job.faking(rank, 64, "cuda"):
            state = parallelize(ModelSpec.of(blank), Options(layout=Layout(fsdp=64), dtype=torch.bfloat16))
        held |= {64 * p.local_shape.numel() / p.shape.numel() for p in state.params if "experts" in p.name}
    assert held == {1}


def test_a_later_dim_that_does_not_divide_trains_saves_and_resumes(on_ranks, folder_of, tmp_path):
    def main(folder):
        model = sw.load(folder, "fsdp", "float32")
        assert model.model.layers[0].mlp.experts.down_proj.placements[0].dim == 1  # of (2, 40, 24)
        assert_step(model, oracle.load(folder), tiny.packed())
        (optimizer := torch.optim.AdamW(model.parameters(), fused=True)).step()
        sw.save_state(tmp_path / "state", model, optimizer)
        other = sw.load(folder, "tp", "float32")
        sw.load_state(tmp_path / "state", other, torch.optim.AdamW(other.parameters()))
        sw.save(model, tmp_path / "model")
        assert_close(
            sw.logits(other, tiny.plain()), oracle.run(oracle.load(tmp_path / "model"), tiny.plain()).logits, "logits"
        )

    on_ranks(3, main, folder_of("mixtral", num_local_experts=2))
