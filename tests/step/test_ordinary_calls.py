"""A laid-out model is right or it raises, whatever is done to it, and an error leaves it usable."""

from unittest.mock import patch

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import shardwright as sw
from shardwright.parallel.activation import tiling
from tests.support import oracle, tiny
from tests.support.equal import assert_gradients, assert_step
from tests.support.machine import REFUSED, run_machine


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"grad_checkpoint": True}, {"zero": 2}, {"cpu_offload": True}], ids=str)
@pytest.mark.parametrize("layout", ["fsdp", "ddp", "ring", "tpsp", "pp"])
@pytest.mark.sample(1)
def test_any_order_of_ordinary_calls_equals_plain_transformers(on_ranks, folder_of, tmp_path, layout, options, seed):
    on_ranks(2, run_machine, folder_of(), tmp_path, layout, seed, **options)


def test_an_optimizer_that_was_made_too_early_is_refused(on_ranks):
    def main():
        model = tiny.model()
        optimizer = torch.optim.AdamW(model.parameters())
        sw.forward_backward(sw.parallelize(model), tiny.plain())
        with pytest.raises(REFUSED, match=r"made before sw\.parallelize"):
            optimizer.step()
        torch.optim.AdamW(model.parameters(), fused=True).step()

    on_ranks(2, main)


def test_checkpointing_that_is_turned_on_after_loading_runs_in_tiles(folder_of):
    model, lengths = sw.load(folder_of(), dtype="float32").train(), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[1]))
    with patch.dict(tiling.TILE_LIMITS, cpu=(1, 8)):
        assert_step(model, oracle.load(folder_of()), tiny.plain(1, 32))
    assert lengths[:4] == [8] * 4


def test_torchs_own_clipping_raises_under_pp_alone(on_ranks, folder_of):
    def main(folder, layout):
        sw.forward_backward(model := sw.load(folder, layout, "float32"), tiny.plain())
        try:
            clip_grad_norm_(model.parameters(), 1.0)
        except sw.ShardwrightError as error:
            return "sw.clip_grad_norm" in str(error)
        return False

    assert [on_ranks(2, main, folder_of(), layout) for layout in ("pp", "fsdp")] == [[True] * 2, [False] * 2]


@pytest.mark.parametrize(
    "marks",
    [
        {"cu_seq_lens_q": torch.tensor([0, 5, 13, 16]), "cu_seq_lens_k": torch.tensor([0, 5, 13, 16])},
        {"seq_idx": torch.tensor([[0] * 5 + [1] * 8 + [2] * 3])},
        {"position_ids": tiny.packed(((5, 8, 3),))["position_ids"] + 1},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_documents_are_apart_however_they_are_marked(folder_of, marks):
    batch, model = tiny.packed(((5, 8, 3),)), sw.load(folder_of(), dtype="float32")
    sw.forward_backward(model, {"input_ids": batch["input_ids"]} | marks)
    assert_gradients(model, oracle.run(oracle.load(folder_of()), batch))


def test_changes_after_loading_work_or_name_the_call_to_use(folder_of):
    model, plain = sw.load(folder_of(), dtype="float32"), oracle.load(folder_of())
    assert_step(model, plain, tiny.plain())
    runs = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(None))
    model.gradient_checkpointing_enable()
    assert_step(model, plain, tiny.packed())
    assert len(runs) == 2
    model.train()(input_ids=tiny.ids(1, 9), labels=tiny.ids(1, 9)).loss.backward()
    assert len(runs) == 4
    with pytest.raises(REFUSED, match=r"before sw\.parallelize"):
        model.resize_token_embeddings(200)

    def halve(module, args, output):
        output.logits = output.logits / 2

    def ban(module, args, output):
        output.logits[..., 7] = -1e4

    with model.register_forward_hook(halve), plain.register_forward_hook(halve):
        assert_step(model, plain, tiny.plain())
    with model.register_forward_hook(ban), pytest.raises(REFUSED, match="put it on the head"):
        sw.forward_backward(model, tiny.plain())
    assert_step(model, plain, tiny.plain())
    sw.load(folder_of(), grad_checkpoint=True).gradient_checkpointing_enable()
