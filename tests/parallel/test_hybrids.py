import logging
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5 import modeling_qwen3_5

import shardwright as sw
from shardwright.families.faster import functions
from shardwright.families.mixers import indexer, recurrence
from shardwright.runtime.comm import collectives
from shardwright.runtime.logs import log
from tests.support import published, tiny
from tests.support.equal import assert_step
from tests.support.published import assert_equal

SEQUENCE = ["ulysses", "ring", "tpsp", "odysseus"]
# Gated delta rule, KDA, Mamba 1 and 2, a short convolution, chunked attention, two kinds of indexer, and a table of
# positions that is given the row's own count.
SPLIT = ["qwen3_5_text", "kimi_linear", "jamba", "nemotron_h", "lfm2", "llama4_text", "deepseek_v32", "qwen4_text"]
SPLIT += ["bart"]
# ALiBi with a residual passed in; a recurrence of its own beside experts; positions that the model counts itself.
GATHERED = ["bloom", "minimax", "roberta"]


@pytest.mark.parametrize("axis", SEQUENCE)
@pytest.mark.parametrize("family", SPLIT)
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.sample(5)
def test_every_kind_of_mixer_is_equal_with_the_sequence_split(on_ranks, family, axis, checkpoint):
    on_ranks(2, assert_equal, family, axis, grad_checkpoint=checkpoint)


LAYOUTS = ["ring", "ulysses", "ring=2,tp=2", "ulysses=2,pp=2"]


@pytest.mark.parametrize(  # tp refuses RoBERTa, whose layers it cannot tell apart
    ("family", "layout"), [(x, y) for x in GATHERED for y in LAYOUTS if (x, y) != ("roberta", "ring=2,tp=2")]
)
@pytest.mark.sample
def test_other_layers_are_equal_on_the_gathered_sequence(on_ranks, family, layout):
    on_ranks(4 if "," in layout else 2, assert_equal, family, layout, grad_checkpoint=True)


@pytest.mark.parametrize("layout", ["ring=2,ulysses=2", "ring=2,tpsp=2", "fsdp=2,ulysses=2,ep=4", "ring=2,pp=2"])
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "qwen4_moe_text", "minimax"])
@pytest.mark.sample
@pytest.mark.thorough
def test_hybrid_mixtures_are_equal_under_pairs_of_axes(on_ranks, family, layout):
    """Of its three rows, one data rank gets two, and the other a micro-batch of filler."""
    batch = tiny.packed(((5, 8, 3), (1, 13, 2), (1, 1, 14)))
    on_ranks(4, assert_equal, family, layout, batch, 1, keep_attention=True)


def test_more_ranks_than_heads_or_tokens_are_equal(on_ranks):
    def main():
        heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 8}
        sizes = {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 24, "linear_value_head_dim": 8}
        ours, reference = (tiny.model("qwen3_5_text", num_hidden_layers=4, **heads, **sizes) for _ in range(2))
        model = sw.parallelize(ours, "ring=4")
        for batch in (tiny.packed(), tiny.plain(1, 3)):
            assert_step(model, reference, batch)

    on_ranks(4, main)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "deepseek_v32"])
def test_long_documents_are_equal_in_segments_and_tiles(family):
    with patch.dict(recurrence.SEGMENT_TOKENS, cpu=7), patch.dict(indexer.TILE_PAIRS, cpu=1):
        assert_equal(family, "fsdp", tiny.packed(((37, 3),)))


def test_each_rank_scans_only_its_heads_and_sends_what_the_formula_says(on_ranks):
    def main():
        model, shapes = sw.parallelize(published.model("qwen3_5_text"), "ulysses", zero=0), []
        own, ours = modeling_qwen3_5.torch_chunk_gated_delta_rule, functions.gated_delta_rule

        def spy(query, key, value, *rest):
            shapes.append(value.shape[1:3])
            return ours(query, key, value, *rest)

        before = collectives.bytes_sent["all_to_all"]
        with patch.object(functions, "gated_delta_rule", spy):
            sw.forward_backward(model, tiny.plain(1, 64))
        assert shapes[-2:] == [(64, 4)] * 2  # of 8 value heads
        assert modeling_qwen3_5.torch_chunk_gated_delta_rule is own
        c = model.config
        keys, values = c.linear_num_key_heads * c.linear_key_head_dim, 8 * c.linear_value_head_dim
        attention = 2 * 32 * (c.num_attention_heads + c.num_key_value_heads) * c.head_dim
        scan, halo = 32 * (2 * keys + 2 * values + 2 * 8), 3 * (2 * keys + values)
        assert collectives.bytes_sent["all_to_all"] - before == 2 * 4 * (attention + scan + halo)

    on_ranks(2, main)


@pytest.mark.parametrize("heeds", [True, False])
def test_a_fast_kernel_gets_the_whole_row_only_if_it_keeps_documents_apart(heeds):
    own, rows = modeling_qwen3_5.torch_chunk_gated_delta_rule, []

    def kernel(q, k, v, g, beta, cu_seqlens=None, **options):
        rows.append(v.shape[1])
        lengths = cu_seqlens.diff().tolist() if heeds and cu_seqlens is not None else [v.shape[1]]
        pieces = zip(*(x.split(lengths, 1) for x in (q, k, v, g, beta)), strict=True)
        return torch.cat([own(*piece, **options)[0] for piece in pieces], 1), None

    model, reference = sw.parallelize(published.model("qwen3_5_text"), "fsdp"), published.model("qwen3_5_text")
    with patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel):
        assert_step(model, reference, tiny.packed())
    assert (rows[-1] == 32) == heeds


def test_a_kernel_that_bypasses_ours_is_refused_and_does_not_leak():
    model = sw.parallelize(published.model("qwen3_5_text"), "fsdp")
    with (
        patch.object(modeling_qwen3_5, "causal_conv1d_forward", lambda conv, x, *_, **__: conv(x)[..., : x.shape[-1]]),
        pytest.raises(sw.ShardwrightError, match="cannot be told where documents end"),
    ):
        sw.forward_backward(model, tiny.packed())


class Squares(TorchDispatchMode):
    def __init__(self, length):
        super().__init__()
        self.length, self.found = length, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and sum(size >= self.length for size in out.shape) > 1:
            self.found.append(func)
        return out


@pytest.mark.parametrize("family", ["llama4_text", "deepseek_v32", "qwen4_text"])
@pytest.mark.sample
def test_chunks_and_indexers_need_no_length_by_length_tensor(family):
    model, batch = sw.parallelize(published.model(family), "fsdp"), tiny.plain(1, 1100)
    with Squares(1100) as ours:
        sw.logits(model, batch)
    with Squares(1100) as stock, torch.no_grad():
        published.model(family)(**batch, use_cache=False)
    assert stock.found and not ours.found


def test_the_log_says_what_is_gathered(on_ranks):
    def main():
        with patch.object(log, "level", logging.INFO), patch.object(log, "info") as info:
            sw.parallelize(published.model("bloom"), "ring")
        assert "runs the self_attention of 4 layers on the gathered sequence" in info.call_args[0][0]

    on_ranks(2, main)
