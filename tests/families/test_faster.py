"""Our kernels beside the families' own code, which they replace only where they equal it."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_neox import modeling_gpt_neox as gpt_neox
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.t5 import modeling_t5 as t5
from transformers.models.zamba2 import modeling_zamba2 as zamba2

from shardwright.families.faster import activations, functions, norms
from shardwright.kernels.gated import Gated
from tests.support import tiny
from tests.support.delta_rule import delta_rule_by_token
from tests.support.equal import assert_close


def noise(*shapes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def results(function, inputs, more=()):
    """The outputs, and every gradient."""
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    upstream = [x.detach() for x in noise(*(out.shape for out in outputs))]
    return [*outputs, *torch.autograd.grad(outputs, [*(x for x in inputs if x.requires_grad), *more], upstream)]


def assert_equal(ours, theirs):
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert_close(a, b, f"result {index}")


class DampedRMSNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize(
    ("kind", "inputs", "is_replaced"),
    [
        (llama.LlamaRMSNorm, 1, True),
        (gemma2.Gemma2RMSNorm, 1, True),
        (qwen3_5.Qwen3_5RMSNormGated, 2, True),
        (t5.T5LayerNorm, 1, True),
        (partial(zamba2.Zamba2RMSNormGated, group_size=24), 2, True),
        (partial(zamba2.Zamba2RMSNormGated, group_size=8), 2, False),
        (DampedRMSNorm, 1, False),
        (cohere.CohereLayerNorm, 1, False),
    ],
)
def test_a_norm_is_replaced_only_by_its_equal(kind, inputs, is_replaced):
    own = tiny.randomize(nn.Sequential(kind(24)))[0]
    norms.fuse(ours := copy.deepcopy(own))
    given = noise(*[(2, 5, 24)] * inputs)
    assert_equal(results(ours, given, [ours.weight]), results(own, given, [own.weight]))
    assert ("forward" in vars(ours)) == is_replaced


def test_a_norm_whose_weight_is_a_buffer_is_left_alone():
    norm = llama.LlamaRMSNorm(8)
    del norm.weight
    norm.register_buffer("weight", torch.ones(8))
    norms.fuse(norm)
    assert "forward" not in vars(norm)


def mlp(forward):
    kind = type("Mlp", (llama.LlamaMLP,), {"forward": forward})
    return tiny.randomize(kind(tiny.config()))


def gated(m, x):
    return m.act_fn(m.gate_proj(x)) * m.up_proj(x)


@pytest.mark.parametrize(
    ("forward", "is_replaced"),
    [
        (llama.LlamaMLP.forward, True),
        (lambda m, x: m.down_proj(m.up_proj(x) * nn.functional.gelu(m.gate_proj(x), approximate="tanh")), True),
        (lambda m, x: m.down_proj(m.up_proj(x) * nn.functional.gelu(m.gate_proj(x))), False),
        (lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x).clamp(max=50)) * m.up_proj(x)), False),
        (lambda m, x: m.down_proj(gated(m, x * 1.5)), False),
        (lambda m, x: m.down_proj(gated(m, x)) * 1.01, False),
        (lambda m, x: m.down_proj(gated(m, x)) + x, False),
        (lambda m, x: m.down_proj(nn.functional.dropout(gated(m, x), 1e-9)), False),
    ],
)
def test_an_mlps_activation_is_replaced_only_by_its_equal(forward, is_replaced):
    activations.fuse(ours := mlp(forward))
    own, given = mlp(forward), noise((2, 5, 36))
    with patch.object(Gated, "__call__", autospec=True, side_effect=Gated.__call__) as kernel:
        ours(*given)
        kernel.reset_mock()  # the probe has called it too
        found = results(ours, given, list(ours.parameters()))
    assert_equal(found, results(own, given, list(own.parameters())))
    assert kernel.called == is_replaced


@pytest.mark.parametrize(("family", "form"), [("qwen3_moe", Gated()), ("gpt_oss", Gated(1.702, 0, 7, 1, True))])
def test_the_experts_activation_is_found_with_its_clamp(family, form):
    assert activations.of_experts(tiny.model(family).model.layers[0].mlp.experts, 48) == form


@pytest.mark.parametrize(
    ("family", "turned", "is_replaced"), [(llama, 8, True), (gpt_neox, 4, True), (cohere, 8, False)]
)
def test_a_rotary_embedding_is_replaced_only_by_its_equal(family, turned, is_replaced):
    q, k, cos, sin = noise((1, 4, 5, 8), (1, 2, 5, 8), (1, 5, turned), (1, 5, turned))
    given, own = (q, k, cos.detach(), sin.detach()), family.apply_rotary_pos_emb
    ours = results(partial(functions.rotary, own), given)
    assert_equal(ours, results(own, given))
    assert ("Rotate" in type(ours[0].grad_fn).__name__) == is_replaced


@pytest.mark.parametrize(("length", "decay"), [(1, 1.0), (32, 0.01), (77, 0.3), (77, 20.0)])
def test_the_delta_rule_equals_the_recurrence_token_by_token(length, decay):
    q, k, v, g, beta, state = noise(*[(2, length, 2, 8)] * 2, (2, length, 4, 6), *[(2, length, 4)] * 2, (2, 4, 8, 6))
    given = q, k, v, -decay * g.abs(), beta.sigmoid(), state
    ours = functions.delta_rule(qwen3_5.torch_chunk_gated_delta_rule, {0: q, "g": given[3]})
    assert ours is not qwen3_5.torch_chunk_gated_delta_rule
    given = [x.detach().requires_grad_() for x in given]
    assert_equal(results(partial(ours, use_qk_l2norm_in_kernel=True), given), results(delta_rule_by_token, given))


def test_another_delta_rule_is_left_alone():
    def doubled(q, k, v, g, beta, **options):
        return qwen3_5.torch_chunk_gated_delta_rule(q, k, v, g, 2 * beta, **options)

    assert functions.delta_rule(doubled, dict(zip((0, "g"), noise((1, 3, 2, 8), (1, 3, 2)), strict=True))) is doubled
