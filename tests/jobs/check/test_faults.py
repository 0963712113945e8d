"""Seeds faults that leave the loss looking normal, and sees each caught and placed."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.families.attention import Mask
from shardwright.kernels.criteria import LogitTransform
from shardwright.parallel.fsdp.shard import make_units
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.parallel.state import state_of
from shardwright.step.shares import MicroBatch


def change_kwargs(module, change):
    module.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | change(kwargs)), with_kwargs=True)


def all_gradients_off_by_the_degree(model):
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad / 2)


def one_gradient_off_by_the_degree(model):
    model.model.layers[1].self_attn.o_proj.weight.register_hook(lambda grad: grad * 2)


def one_percent_on_one_rank(model):
    model.model.layers[1].mlp.up_proj.weight.register_hook(lambda grad: grad * (1.01 if dist.get_rank() else 1))


def missing_reduction_on_one_norm(model):
    state = state_of(model)
    (weight,) = [w for w in state.params if w.name == "model.layers.1.post_attention_layernorm.weight"]
    weight.reduce = state.mesh.group()
    state.units[:] = make_units(state)


def label_lost_at_a_border(model):
    slots = MicroBatch.slots

    def lossy(self, labelled):
        return tuple(x[:-1] if labelled and dist.get_rank() == 0 else x for x in slots(self, labelled))

    patch.object(MicroBatch, "slots", lossy).start()


def local_positions(model):
    change_kwargs(model.model, lambda kwargs: {"position_ids": torch.arange(kwargs["position_ids"].shape[1])[None]})


def dropped_window(model):
    change_kwargs(model.model.layers[2].self_attn, lambda kwargs: {"attention_mask": Mask(None)})


def documents_see_each_other(model):
    state = state_of(model)
    forward = state.forward
    state.forward = lambda mode, attention, *rest: forward(
        mode, replace(attention, zigzag=Zigzag([sum(attention.zigzag.lengths)], 1)), *rest
    )


def broken_tie(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())


def tie_not_summed_across_stages(model):
    for weight in state_of(model).params:
        weight.stages = None


def dropped_soft_cap(model):
    state_of(model).head.trunk.transform = LogitTransform()


def stale_weight_on_one_rank(model):
    if dist.get_rank() == 1:
        model.model.layers[1].mlp.gate_proj.weight.data.mul_(1.2)


def output_summed_twice(model):
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, args, output: output * 2)


def backward_cut_off(model):
    model.model.layers[1].mlp.act_fn.forward = lambda x, act=model.model.layers[1].mlp.act_fn.forward: (
        act(x).detach() + 0 * x
    )


def ignored_labels_trained_on(model):
    of_slots = MicroBatch._of_slots
    patch.object(
        MicroBatch,
        "_of_slots",
        lambda self, values, padding: of_slots(self, np.where(values == -100, 0, values), padding),
    ).start()
    patch.object(
        MicroBatch, "on_device", lambda self, array: torch.from_numpy(np.where(array == -100, 0, array))
    ).start()


# fault, layout, module, direction, ranks, ratio, whether bfloat16 catches it too
FAULTS = [
    (all_gradients_off_by_the_degree, "fsdp", "model.norm", "backward", [0, 1], 0.5, True),
    (one_gradient_off_by_the_degree, "tp", "model.layers.1.self_attn.o_proj", "backward", [0, 1], 2, True),
    (one_percent_on_one_rank, "fsdp", "model.layers.1.mlp.up_proj", "backward", [1], 1.01, False),
    (one_percent_on_one_rank, "ddp", "model.layers.1.mlp.up_proj", "backward", [1], 1.01, True),
    (missing_reduction_on_one_norm, "tpsp", "model.layers.1.post_attention_layernorm", "backward", [0, 1], None, True),
    (label_lost_at_a_border, "ulysses", "lm_head", "forward", [0], None, True),
    (local_positions, "ulysses", "model.rotary_emb", "forward", [1], None, True),
    (dropped_window, "ring", "model.layers.2.self_attn.o_proj", "forward", [0, 1], None, True),
    (documents_see_each_other, "fsdp", "model.layers.0.self_attn.o_proj", "forward", [0, 1], None, True),
    (broken_tie, "fsdp", "lm_head", "backward", [0, 1], None, True),
    (tie_not_summed_across_stages, "pp", "model.embed_tokens", "backward", [0, 1], None, True),
    (dropped_soft_cap, "odysseus", "lm_head", "forward", [0, 1], None, True),
    (stale_weight_on_one_rank, "ddp", "model.layers.1.mlp.gate_proj", "forward", [1], 1.2, True),
    (output_summed_twice, "tp", "model.layers.0.self_attn.q_proj", "forward", [0, 1], 2, True),
    (backward_cut_off, "pp", "model.layers.1.mlp.act_fn", "backward", [0], 0, True),
    (ignored_labels_trained_on, "ring", "lm_head", "forward", [0], None, True),
]


def checked(folder, layout, fault, dtype, mode="correctness"):
    try:
        return sw.check(folder, layout, mode=mode, length=32, dtype=dtype, transform=fault)
    finally:
        patch.stopall()


@pytest.mark.parametrize(("fault", "layout", "module", "direction", "ranks", "ratio", "in_bfloat16"), FAULTS)
@pytest.mark.sample(2)
def test_a_fault_is_caught_and_placed(on_ranks, folder_of, fault, layout, module, direction, ranks, ratio, in_bfloat16):
    for report in on_ranks(2, checked, folder_of("gemma2"), layout, fault, "float32"):
        assert not report.passed
        found = report.results[0].departure
        assert (found.module, found.direction, found.ranks) == (module, direction, ranks), found
        assert found.ratio == (None if ratio is None else pytest.approx(ratio, abs=1e-4))
    assert on_ranks(2, checked, folder_of("gemma2"), layout, fault, "bfloat16")[0].passed != in_bfloat16


def test_learning_does_not_hide_a_gradients_scale(on_ranks, folder_of):
    report = on_ranks(2, checked, folder_of(), "fsdp", all_gradients_off_by_the_degree, "float32", "learning")[0]
    (result,) = report.results
    assert not report.passed
    assert result.reference_losses[-1] < result.losses[-1] < result.losses[0]


class Wrapper(torch.nn.Module):
    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.factor = inner, factor

    def forward(self, **inputs):
        return self.inner(**inputs).logits * self.factor


def test_with_no_layout_a_wrapper_is_run_by_its_own_forward(folder_of):
    assert checked(folder_of(), None, lambda model: Wrapper(model, 1), "float32", "all").passed
    found = checked(folder_of(), None, lambda model: Wrapper(model, 1.01), "float32").results[0].departure
    assert (found.module, found.ratio) == ("lm_head", pytest.approx(1.01))


def test_with_no_layout_the_users_own_attention_is_what_runs(folder_of):
    def use_short_sighted_attention(model):
        from transformers import AttentionInterface

        AttentionInterface.register("own", lambda module, q, k, v, attention_mask, **_: (q.transpose(1, 2), None))
        model.set_attn_implementation("own")

    found = checked(folder_of(), None, use_short_sighted_attention, "float32").results[0].departure
    assert found.module == "model.layers.0.self_attn.o_proj"


def test_a_wrapper_that_a_layout_would_bypass_is_refused(on_ranks, folder_of):
    def main(folder):
        with pytest.raises(sw.ShardwrightError, match="would bypass"):
            checked(folder, "fsdp", lambda model: Wrapper(model, 2), "float32")

    on_ranks(2, main, folder_of())
