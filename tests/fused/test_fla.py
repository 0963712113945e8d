"""The real flash-linear-attention, through a packed Qwen3.5 under ring attention."""

from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwright as sw
from shardwright.families.mixers import recurrence
from tests import simulated
from tests.fused import interpreted_fla
from tests.support import oracle, tiny
from tests.support.delta_rule import delta_rule_by_token
from tests.support.equal import TOLERANCE, assert_step_gives, whole
from tests.support.pool import Pools

SIZES = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "intermediate_size": 24}
SIZES |= {"num_key_value_heads": 1, "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SIZES |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
BATCH = tiny.packed(((70, 9, 30),))


def step(folder, batch, expected, on_cpu):
    if on_cpu:
        interpreted_fla.enable()  # before transformers' module, which notes the devices that fla runs on
    from transformers.models.qwen3_5 import modeling_qwen3_5

    from shardwright.runtime import devices

    model, lengths, real = sw.load(folder, "ring=2", "float32"), [], modeling_qwen3_5.torch_chunk_gated_delta_rule

    def seen(*args, **kwargs):
        out = real(*args, **kwargs)
        if kwargs.get("cu_seqlens") is not None:
            lengths.append((kwargs["cu_seqlens"].diff().tolist(), out[0].grad_fn.name()))
        return out

    with patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", seen), devices.without_tf32():
        assert_step_gives(model, expected, batch)
    return lengths[-1]


@pytest.fixture(scope="module")
def with_fla(device, variables):
    on_cpu = device == simulated.NAME
    with closing(Pools() if on_cpu else Pools(device, variables | {"TRITON_F32_DEFAULT": "ieee"})) as pools:
        yield lambda fn, *args: pools(2, fn, *args, on_cpu, timeout=800)


@pytest.mark.timeout(900)
def test_every_gradient_is_that_of_plain_transformers(with_fla, folder_of):
    folder = folder_of("qwen3_5_text", **SIZES)
    for lengths, node in with_fla(step, folder, BATCH, oracle.run(oracle.load(folder), BATCH)):
        assert lengths == [70, 9, 30]
        assert "ChunkGatedDeltaRule" in node


@pytest.mark.timeout(900)
def test_its_state_goes_down_a_tree_of_shared_prefixes(with_fla, folder_of):
    folder, ids = folder_of("qwen3_5_text", **SIZES), tiny.ids(3, 30)
    ids[:, :19] = ids[0, :19]
    for lengths, _ in with_fla(step, folder, {"input_ids": ids}, oracle.run(oracle.load(folder), {"input_ids": ids})):
        assert lengths == [11, 11, 11]


@pytest.mark.simulated
@pytest.mark.timeout(900)
def test_fast_decays_cost_fla_digits_with_or_without_us(with_fla, tmp_path):
    """A new model forgets almost all at each token. The decay's gradient is then a small difference of large sums."""

    def errors(folder, truth, _):
        interpreted_fla.enable()
        model, stock = sw.load(folder, "ring=2", "float32"), oracle.run(oracle.load(folder), BATCH).grads
        recurrence._is_fast.clear()  # the probes, which have no kernel, ran on the same device
        sw.forward_backward(model, BATCH)
        ours = {name: whole(p.grad) for name, p in model.named_parameters()}
        return [{name: float((x[name] - g).norm() / g.norm()) for name, g in truth.items()} for x in (ours, stock)]

    from transformers.models.qwen3_5 import modeling_qwen3_5

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny.config("qwen3_5_text", **SIZES)).save_pretrained(tmp_path)
    with patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", delta_rule_by_token):
        truth = oracle.run(oracle.load(tmp_path, torch.float64), BATCH).grads
    ours, stock = with_fla(errors, tmp_path, truth)[0]
    inexact = {name for name, error in ours.items() if error > TOLERANCE}
    assert {name.partition("linear_attn.")[2] for name in inexact} == {"A_log", "dt_bias", "in_proj_a.weight"}
    assert all(ours[name] < 3 * stock[name] for name in inexact)
