"""Pins the private torch names. The attention kernels are pinned in tests/kernels."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardwright.runtime import private
from shardwright.step.optimizers.muon import newton_schulz


def test_slots_are_where_a_module_reads_its_tensors():
    module = nn.BatchNorm1d(2)
    private.parameter_slots(module)["weight"] = weight = torch.ones(2, requires_grad=True) * 3
    private.buffer_slots(module)["running_mean"] = mean = torch.ones(2)
    assert module.weight is weight
    assert module.running_mean is mean


def test_the_innermost_saved_tensors_hooks_are_found():
    with torch.autograd.graph.saved_tensors_hooks(repr, str), torch.autograd.graph.saved_tensors_hooks(len, abs):
        assert private.current_saved_tensors_hooks() == (len, abs)


def test_hooks_are_seen():
    module = nn.Linear(1, 1)
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        module.register_full_backward_hook,
    ):
        with register(print):
            assert private.has_hooks(module)
        assert not private.has_hooks(module)


def test_a_tensor_loaded_on_meta_knows_its_place_in_the_file(tmp_path):
    torch.save({"a": torch.zeros(3), "b": torch.tensor([7, 9], dtype=torch.uint8)}, tmp_path / "x.bin")
    offset = private.offset_in_checkpoint(torch.load(tmp_path / "x.bin", "meta", weights_only=True)["b"])
    assert (tmp_path / "x.bin").read_bytes()[offset : offset + 2] == bytes([7, 9])


def test_local_tensors_are_scaled_in_place_and_the_store_is_shared(on_ranks):
    def main():
        tensor = DTensor.from_local(torch.ones(1), init_device_mesh("cpu", (2,)), [Shard(0)])
        tensor = private.distributed_like(torch.ones(1), tensor)
        private.scale_all([private.local(tensor)], torch.tensor(3.0))
        return tensor.full_tensor().tolist(), private.default_store().add("pinned", 1)

    assert sorted(on_ranks(2, main)) == [([3, 3], 1), ([3, 3], 2)]


def test_tensors_are_cast_and_packed_in_batches():
    targets, rows = [torch.zeros(2, dtype=torch.bfloat16)], torch.empty(2, 3)
    private.copy_all(targets, [torch.tensor([1.0, 2.0])])
    private.chunk_cat([torch.tensor([3, 4, 5]).bfloat16(), *targets], rows)
    assert rows.tolist() == [[3, 4, 1], [5, 0, 2]]


def test_a_function_is_compiled_for_more_shapes_than_torch_allows():
    doubled = torch.compile(lambda x: 2 * x, dynamic=False, fullgraph=True, backend="eager")
    with private.compiling_up_to(12):
        assert [int(doubled(torch.ones(size)).sum()) for size in range(12)] == list(range(0, 24, 2))


def test_torchs_clipping_is_seen(monkeypatch):
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_get_total_norm", torch.nn.utils.clip_grad._get_total_norm)
    seen, weight = [], nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    private.watch_clipping(seen.extend)
    assert torch.nn.utils.clip_grad_norm_([weight], 9) == 1
    assert seen == [weight.grad]


def test_writes_are_counted():
    assert private.write_count(torch.ones(1).mul_(2)) == 1


def test_nested_tensors_and_views_are_found():
    nested = private.map_tensors(lambda x: x[0], {"a": (torch.ones(2), 3)})
    assert private.leaves(nested) == [1, 3]
    assert private.is_view(nested["a"][0])


def test_the_orthogonalization_is_muons():
    weight = nn.Parameter(torch.zeros(6, 6))
    weight.grad = torch.eye(6) + torch.arange(36.0).view(6, 6).sin()
    torch.optim.Muon([weight], lr=1.0, momentum=0.0).step()
    assert torch.equal(newton_schulz(weight.grad.bfloat16()).float(), -weight)


def test_a_function_can_be_kept_from_the_compiler():
    seen = []
    inner = private.outside_graphs(lambda x: seen.append(torch.compiler.is_compiling()) or x + 1)
    assert torch.compile(lambda x: inner(x * 2), backend="eager")(torch.ones(())) == 3
    assert seen == [False]


def test_dtensors_are_gathered_without_the_collective_that_corrupts_the_heap(on_ranks):
    def main():
        mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(20.0).view(5, 4)
        for dim in (0, 1):  # uneven and even
            mine = whole.chunk(2, dim)[mesh.get_rank()].requires_grad_()
            tensor = DTensor.from_local(mine, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                gathered = tensor.full_tensor()
            assert torch.equal(gathered, whole)
            assert {e.name for e in profile.events() if e.name.startswith("c10d::")} == {"c10d::allgather_"}
            assert torch.equal(torch.autograd.grad(gathered, mine, whole)[0], mine)

    on_ranks(2, main)
