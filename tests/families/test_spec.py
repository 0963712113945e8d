import pytest
import transformers

from scripts import shrink
from shardwright.families import towers
from shardwright.families.probe.verdicts import probe_packing
from shardwright.families.spec import ModelSpec
from tests.support import tiny


def spec_of(family):
    config = transformers.CONFIG_MAPPING[family].from_dict(next(shrink.configs(family))[1])
    return ModelSpec.of(transformers.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("lfm2", ["convolution", "convolution", "attention", "convolution"]),
        ("qwen3_5_text", ["recurrent", "attention"] * 2),
        ("jamba", ["attention", "recurrent"] * 2),
    ],
)
def test_each_layer_has_its_own_mixer_and_its_own_verdict(family, kinds):
    spec = spec_of(family)
    assert [mixer.kind for layer in spec.layers.values() for mixer in layer.mixers] == kinds
    packing, calls = probe_packing(spec), {"attention": 0, "convolution": 1, "recurrent": 2}
    assert not packing.obstacle and list(packing.mixes.values()) == [calls[kind] for kind in kinds]


def test_only_the_layers_that_need_it_run_on_the_gathered_sequence():
    spec = spec_of("minimax")
    assert probe_packing(spec).layers == {"model.layers.1", "model.layers.3"}
    assert str(probe_packing(spec, split=True).gathering) == "the self_attn of 2 layers"


def test_sizes_are_read_for_each_layer():
    sizes = [(one.head_dim, one.kv_heads, one.window) for one in spec_of("gemma4_text").attentions]
    assert sizes == [(24, 2, 5), (32, 1, None)] * 2


def test_only_the_chosen_experts_are_active():
    layer = ModelSpec.of(tiny.model("mixtral")).layers["model.layers.0"]
    assert list(layer.experts) == ["model.layers.0.mlp.experts"]
    assert list(layer.routers) == ["model.layers.0.mlp.gate"]
    assert layer.parameters - layer.active_parameters == (5 - 2) * 3 * 40 * 24


def test_towers_are_stacks_before_the_decoder():
    config = transformers.CONFIG_MAPPING["mistral3"].from_dict(next(shrink.configs("mistral3"))[1])
    model = towers.set_aside(transformers.Mistral3ForConditionalGeneration(config))
    parts = model.model.vision_tower.transformer.layers, [], model.model.language_model.layers
    assert [list(stack.blocks.values()) for stack in ModelSpec.of(model).stacks] == list(map(list, parts))
