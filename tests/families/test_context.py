from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError

import pytest
import torch

import shardwright as sw
from shardwright.families.context import Mode, current
from shardwright.parallel.state import state_of
from tests.support import oracle, tiny
from tests.support.equal import assert_close, assert_step


def test_each_forward_states_its_mode_also_when_it_is_recomputed(folder_of):
    model, modes = sw.load(folder_of(), dtype="float32", grad_checkpoint=True), []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: modes.append(current().mode))
    sw.forward_backward(model, tiny.plain())
    model(tiny.ids(1, 1))
    model.generate(tiny.ids(1, 5), min_new_tokens=3, max_new_tokens=3)
    assert modes == [Mode.TRAIN] * 2 + [Mode.PREFILL] * 2 + [Mode.DECODE] * 2


@pytest.mark.parametrize("in_thread", [False, True])
def test_another_model_that_runs_during_a_step_has_a_context_of_its_own(folder_of, in_thread):
    folder, ids, found = folder_of("mamba"), tiny.ids(2, 7), []
    model, other = (sw.load(folder, dtype="float32") for _ in range(2))
    run = torch.no_grad()(lambda: found.append(other(ids).logits))
    with ThreadPoolExecutor(1) as thread:
        model.backbone.layers[0].register_forward_pre_hook(
            lambda *_: thread.submit(run).result() if in_thread else run()
        )
        assert_step(model, oracle.load(folder), tiny.packed())
    assert_close(found[0], oracle.load(folder)(ids).logits, "logits")


def test_the_plan_of_a_layout_is_frozen(folder_of):
    with pytest.raises(FrozenInstanceError):
        state_of(sw.load(folder_of())).options = None
