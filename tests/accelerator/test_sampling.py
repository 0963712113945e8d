"""Sampling on the accelerator: the CPU's samples, with no wait for each token, and decoding replayed as graphs."""

import pytest
import torch

import shardwright as sw
from shardwright.runtime.patching import wrap_forward
from tests.accelerator.test_costs import starting_with
from tests.generate.test_generate import model_of, on_one_device, tokens_under
from tests.support import generating


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("llama", "fsdp", {"cpu_offload": True}),
        ("gemma2", "tp", {}),
        ("llama", "pp", {}),
        ("gpt_oss", "ep", {}),
        ("qwen2_moe", "tp", {}),
        ("qwen2_moe", "ddp", {}),
        ("qwen3_5_text", "ring", {}),
        ("nemotron_h", "fsdp", {}),
        ("deepseek_v32", "ddp", {}),
        ("bloom", "fsdp", {}),
    ],
)
@pytest.mark.sample(3)
def test_a_seed_gives_the_samples_that_it_gives_on_the_cpu(on_accelerator, family, layout, options):
    assert on_accelerator(2, tokens_under, family, layout, **options) == [on_one_device(family)] * 2


def forty_more_steps(family, layout, dtype="bfloat16", change=lambda model: None):
    """What a call does more if its answers are longer by 40 tokens."""
    model, counts = sw.parallelize(model_of(family), layout, dtype), []
    change(model)
    for limit in (6, 6, 46):
        before = torch.sim.counts()
        found = generating.sampled(model, max_new_tokens=limit, stop=[], top_p=0.9)[0]
        counts.append(torch.sim.counts() - before)
    if dtype == "float32":
        generating.assert_logprobs(model_of(family), generating.prompts(), found, 0.8)
    return counts[2] - counts[1]


@pytest.mark.simulated
@pytest.mark.parametrize("family", ["gemma2", "qwen2_moe", "qwen3_5_text"])
def test_decoding_is_one_graph_a_step_with_no_collective_and_one_late_wait_in_four(on_accelerator, family):
    for counts in on_accelerator(2, forty_more_steps, family, "fsdp", "float32"):
        assert counts["graph replay"] == 40
        assert starting_with("wait", counts) == {"wait event": 10}
        assert starting_with("collective", counts) == {}


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("family", "layout", "waits"), [("llama", "tp", 10), ("qwen2_moe", "tp", 10), ("llama", "pp", 20)]
)
@pytest.mark.sample(1)
def test_a_split_model_decodes_without_waiting_for_each_token(on_accelerator, family, layout, waits):
    for counts in on_accelerator(2, forty_more_steps, family, layout):
        assert starting_with("wait", counts) == {"wait event": waits}


@pytest.mark.simulated
@pytest.mark.parametrize("is_hook", [False, True])
def test_a_forward_that_waits_for_the_device_or_has_a_users_hook_is_not_captured(on_accelerator, is_hook):
    def watch(model):
        if is_hook:
            model.model.norm.register_forward_hook(lambda *_: None)
        else:
            wrap_forward(model.model.norm, lambda forward, x: forward(x if x.isfinite().all() else x * 0))

    counts = on_accelerator(2, forty_more_steps, "llama", "ddp", "float32", watch)
    assert [one["graph replay"] for one in counts] == [0, 0]
