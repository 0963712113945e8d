from itertools import combinations, product

import pytest

from tests.support import tiny
from tests.support.equal import assert_equal, ranks_of
from tests.support.sampling import covering

SINGLE = ["ddp", "fsdp", "ulysses", "ring", "tp", "tpsp", "odysseus", "pp"]
DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox", "opt"]
EXPERTS = ["mixtral", "qwen3_moe", "gpt_oss"]
PAIRS = [pair for pair in combinations(SINGLE, 2) if not {*pair} <= {"tp", "tpsp", "odysseus"}]


@pytest.mark.parametrize("family", [*DENSE, *EXPERTS, "bloom", "mamba"])
@pytest.mark.thorough
def test_one_plain_process_is_equal(folder_of, family):
    assert_equal(folder_of(family), "fsdp")


@pytest.mark.parametrize("axis", SINGLE)
@pytest.mark.parametrize("family", [*DENSE, *EXPERTS, "granite", "olmo2"])
@pytest.mark.sample
def test_every_family_is_equal_under_every_axis(on_ranks, folder_of, family, axis):
    on_ranks(2, assert_equal, folder_of(family), axis)


def test_layers_that_reuse_earlier_keys_and_values_are_equal_with_the_sequence_split(on_ranks, folder_of):
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": tiny.VOCABULARY}
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
    widths = {"num_key_value_heads": 1, "head_dim": 8, "global_head_dim": 16, "intermediate_size": 53}
    on_ranks(2, assert_equal, folder_of("gemma4_text", **sizes, **kinds, **widths), "ring", [tiny.packed()])


@pytest.mark.parametrize("axis", ["ddp", "fsdp", "pp"])
def test_a_model_with_its_own_attention_is_equal_under_batch_and_pipeline_axes(on_ranks, folder_of, axis):
    on_ranks(2, assert_equal, folder_of("bloom"), axis)


@pytest.mark.parametrize("axis", SINGLE)
@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "gpt_oss"])
@pytest.mark.sample
@pytest.mark.thorough
def test_three_ranks_are_equal_with_checkpointing(on_ranks, folder_of, family, axis):
    on_ranks(3, assert_equal, folder_of(family), axis, grad_checkpoint=True)


@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize(("family", "checkpoint"), [("llama", False), ("gemma2", True)])
@pytest.mark.sample(5)
def test_every_pair_of_axes_is_equal(on_ranks, folder_of, family, checkpoint, first, second):
    layout = f"{first}=2,{second}=2"
    on_ranks(4, assert_equal, folder_of(family), layout, [tiny.padded(), tiny.packed()], grad_checkpoint=checkpoint)


FEATURES = {
    "layout": SINGLE,
    "family": ["llama", "gemma2", "gpt_oss"],  # tied; windows and soft caps; experts and sinks
    "zero": [0, 2, 3],
    "activations": [{}, {"grad_checkpoint": True}, {"keep_attention": True}, {"activation_offload": "disk"}],
    "micro_batch_size": [None, 1],
    "cpu_offload": [False, True],
}
EVERY_MIX = list(product(*FEATURES.values()))


def pytest_generate_tests(metafunc):
    if metafunc.function is test_every_pair_of_features_is_equal:
        chosen = covering(EVERY_MIX, metafunc.config.option.seed, strength=2)
        metafunc.parametrize(list(FEATURES), [EVERY_MIX[index] for index in chosen])


def test_every_pair_of_features_is_equal(
    on_ranks, folder_of, layout, family, zero, activations, micro_batch_size, cpu_offload
):
    options = activations | {"zero": zero, "cpu_offload": cpu_offload}
    on_ranks(2, assert_equal, folder_of(family), layout, [tiny.packed()], micro_batch_size, **options)


@pytest.mark.parametrize("zero", [0, 2, 3])
@pytest.mark.parametrize("layout", ["fsdp=2", "ulysses=2", "ddp=2,fsdp=2", "fsdp=2,odysseus=2", "ring=2,pp=2"])
@pytest.mark.thorough
def test_every_zero_stage_is_equal_over_micro_batches(on_ranks, folder_of, layout, zero):
    on_ranks(ranks_of(layout), assert_equal, folder_of("qwen3"), layout, zero=zero, micro_batch_size=1)


@pytest.mark.parametrize("layout", ["fsdp=2", "ddp=2", "pp=2", "odysseus=2"])
def test_weights_kept_on_the_host_are_equal(on_ranks, folder_of, layout):
    on_ranks(2, assert_equal, folder_of(), layout, [tiny.packed()], 1, cpu_offload=True)
