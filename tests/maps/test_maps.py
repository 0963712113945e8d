import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import shardwright as sw
from tests.support import cli, modules, oracle, tiny
from tests.support.equal import assert_close
from tests.support.modules import Stack, assert_mapped_equal

R = Replicate()
STORED = Path(__file__).parents[1] / "stored"
MEGATRON = {"layers.*.up.*": [R, Shard(0)], "layers.*.down.weight": [R, Shard(1)]}


def rows(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("mesh", [(2, 2), [[0, 2], [1, 3]]])
def test_column_then_row_costs_one_all_reduce_each_way(on_ranks, mesh):
    x = rows(5, 6).requires_grad_()
    assert on_ranks(4, assert_mapped_equal, Stack(inner=8), x, MEGATRON, mesh) == [{"all_reduce": 4 * x.nbytes}] * 4


def test_a_map_in_format_1_is_read_run_and_written_back(on_ranks, tmp_path):
    on_ranks(4, assert_mapped_equal, Stack(), rows(5, 6), STORED / "map-1.json", None)
    sw.ShardingMap.load(STORED / "map-1.json").save(tmp_path / "map.json")
    assert sw.ShardingMap.load(tmp_path / "map.json") == sw.ShardingMap.load(STORED / "map-1.json")


def convolutional():
    torch.manual_seed(0)
    layers = (
        nn.Conv1d(4, 6, 3),
        nn.BatchNorm1d(6),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(24, 5),
        nn.SiLU(inplace=True),
    )
    return nn.Sequential(*layers, nn.Linear(5, 3))


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama", "t5", "convolutional"])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sample(1)
def test_any_placements_of_any_module_are_equal(on_ranks, family, seed):
    mask = torch.ones(4, 6, dtype=torch.long).tril(3)
    inputs = {"input_ids": tiny.ids(4, 6), "attention_mask": mask}
    if family == "t5":
        from transformers import T5Config, T5EncoderModel

        module = T5EncoderModel(T5Config(vocab_size=131, d_model=16, d_kv=4, d_ff=22, num_layers=1, num_heads=4)).eval()
    elif family == "convolutional":
        module, inputs = convolutional(), rows(3, 4, 6)
    else:
        module = modules.transformer(family, num_hidden_layers=1, vocab_size=131)
    chance = random.Random(seed)

    def placements(dims, chance=chance):
        return [chance.choice([R, *map(Shard, range(dims))]) for _ in range(2)]

    linears = [name for name, part in module.named_modules() if isinstance(part, nn.Linear)]
    pins = ({name: placements(2) for name in linears if chance.random() < 0.4} for _ in range(2))
    found = sw.ShardingMap({name: placements(p.ndim) for name, p in module.named_parameters()}, *pins)
    on_ranks(4, assert_mapped_equal, module, inputs, found, (2, 2))


def test_a_configs_tp_plan_becomes_a_map_that_generates_and_saves(on_ranks, tmp_path):
    def main():
        reference, ids = modules.transformer("llama"), tiny.ids(2, 6)
        found = sw.ShardingMap.from_tp_plan(reference)
        assert found.parameters["model.layers.*.self_attn.o_proj.weight"] == (Shard(1),)
        assert_mapped_equal(reference, {"input_ids": ids, "labels": ids}, found, [2])
        model = sw.distribute(modules.transformer("llama"), found, [2])
        assert torch.equal(*(m.generate(ids, max_new_tokens=4, do_sample=False) for m in (model, reference)))
        sw.save(model, tmp_path)
        assert_close(oracle.load_whole(tmp_path)(ids).logits, reference(ids).logits, "logits")

    on_ranks(2, main)


def test_with_dropout_replicas_agree_and_shards_differ(on_ranks):
    def main():
        torch.manual_seed(dist.get_rank())
        module = sw.distribute(
            nn.Sequential(nn.Dropout(), nn.Linear(64, 64), nn.Dropout()),
            sw.ShardingMap(inputs={"1": [Shard(0), R]}),
            (2, 2),
        )
        return module(torch.ones(2, 64)).detach()

    first, *others = on_ranks(4, main)
    assert all(torch.equal(first, other) for other in others)
    assert not torch.equal(first[0] == 0, first[1] == 0)


def test_an_entry_that_cannot_be_applied_is_named_on_every_rank(on_ranks):
    def main():
        for found, mesh, message in [
            ({"layers.*.upp.weight": [R]}, [2], r"'layers.\*.upp.weight' matches no parameter"),
            ({"layers.0.up.bias": [Shard(1)]}, [2], "'layers.0.up.bias' shards a dim"),
            ({"layers.0.up.bias": [R, R]}, [2], "2 placements, and the mesh has 1 axes"),
            ({"layers.0.up.bias": [Partial()]}, [2], "a partial sum"),
            ({"layers.0.up.bias": ["Shard"]}, [2], "the placement 'Shard'"),
            ({"*.bias": [R], "*.up.*": [Shard(0)]}, [2], "disagree on layers.0.up.bias"),
            ({"inputs": {"blocks.*": [R]}}, [2], "matches no module"),
            ({"inputs": {"layers.0:y": [R]}}, [2], "'layers.0:y' names a tensor"),
            ({"version": 2}, [2], "upgrade shardwright"),
            ({}, (2, 2), "the mesh has 4 ranks"),
            ({}, [[0, 0]], "each rank once"),
        ]:
            with pytest.raises(sw.ShardwrightError, match=message):
                sw.distribute(Stack(), found, mesh)(rows(2, 6))
        with pytest.raises(sw.ShardwrightError, match="different inputs"):
            sw.distribute(Stack(), {}, [2])(rows(2, 6) + dist.get_rank())

    on_ranks(2, main)


def test_check_passes_and_times_a_map_and_finds_a_fault_in_one(on_ranks):
    def spoiled(module):
        module.layers[1].up.weight.register_hook(lambda grad: grad * 1.01)

    def main():
        options = {"sharding_map": MEGATRON, "mesh": (2, 2), "inputs": rows(8, 6), "bench_iters": 1}
        return sw.check(Stack(), **options), sw.check(Stack(), **options, mode="correctness", transform=spoiled)

    sound, faulty = on_ranks(4, main)[0]
    assert sound.passed
    assert sound.results[0].forward.bytes_sent == {"all_reduce": 2 * rows(8, 6).nbytes}
    assert (faulty.passed, faulty.results[0].departure.module) == (False, "layers.1.up")


@pytest.mark.thorough
def test_the_commands_find_a_map_for_an_encoder_and_check_it(tmp_path):
    modules.transformer("bert").save_pretrained(tmp_path)
    (tmp_path / "slow.yaml").write_text("like: h100\nflops_float32: 1GFLOP/s")
    found = cli.report(
        "autoshard",
        tmp_path,
        "--mesh",
        2,
        "--hardware",
        tmp_path / "slow.yaml",
        "--length",
        8,
        "--out",
        tmp_path / "map.json",
    )
    assert sw.ShardingMap.load(found["map"]) == sw.ShardingMap.load(tmp_path / "map.json")
    report = cli.report("check", tmp_path, "--sharding-map", tmp_path / "map.json", "--length", 8, "--bench-iters", 1)
    assert report["passed"]
    assert report["results"][0]["forward_backward"]["bytes_sent"]
