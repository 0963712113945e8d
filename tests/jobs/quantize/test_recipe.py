import pytest
import torch

from shardwright.config.recipe import SCHEMES, Group, Recipe, Smoothing
from shardwright.config.rounding import Rounding, storage
from shardwright.errors import ShardwrightError
from shardwright.jobs.quantize import recipe

WRITTEN = """
quant_stage:
  quant_modifiers:
    GPTQModifier:
      targets: Linear
      scheme: W4A16_ASYM
      ignore: [lm_head, "re:.*gate$"]
      dampening_frac: 1e-1
"""
SAVED = """
default_stage:
  default_modifiers:
    GPTQModifier:
      targets: [Linear]
      block_size: 128
      requires_calibration_data: true
      config_groups:
        group_0:
          input_activations: null
          weights:
            strategy: group
            group_size: 32
            num_bits: 4
            dynamic: false
            observer: memoryless_minmax
            actorder: !!python/object/apply:compressed_tensors.quantization.quant_args.ActivationOrdering [static]
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
    return recipe.read(tmp_path / "recipe.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_is_read_as_people_write_it_and_as_llm_compressor_saves_it(tmp_path, encoding):
    expected = Recipe((Group(weights=Rounding(symmetric=False), ignore=("lm_head", "re:.*gate$"), damping=0.1),))
    assert read(tmp_path, WRITTEN.replace("\n", "\r\n"), encoding) == expected
    assert read(tmp_path, SAVED, encoding) == Recipe((Group().sized(32),))
    assert read(tmp_path, SAVED.replace("bits: 4", "bits: '4'"), encoding) == Recipe((Group().sized(32),))


@pytest.mark.parametrize("name", SCHEMES)
def test_the_recipe_that_we_write_reads_back(tmp_path, name):
    first = Group("gptq", *SCHEMES[name], ("re:.*mlp",), ("lm_head",), ordered=False)
    groups = first if first.group_size else first.sized(64), Group("rtn", searched=False).sized("channel")
    ours = Recipe(groups, (Smoothing("smoothquant", 0.8, ("re:.*norm",)), Smoothing("awq")), SCHEMES["FP8"][1])
    assert read(tmp_path, recipe.text(ours)) == ours


@pytest.mark.parametrize("name", sorted(set(SCHEMES) - {"W8A16_ASYM"}))
def test_a_scheme_is_what_compressed_tensors_means_by_its_name(name):
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    group, theirs = Group("gptq", *SCHEMES[name]), preset_name_to_scheme(name, [])
    ours = QuantizationScheme(targets=[], **recipe.scheme_arguments(group if group.group_size else group.sized(128)))
    unsaid = {key: {"observer", "zp_dtype"} for key in ("weights", "input_activations")}
    assert ours.model_dump(exclude=unsaid) == theirs.model_dump(exclude=unsaid)
    assert storage(*SCHEMES[name]) == infer_module_format(torch.nn.Linear, theirs).value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WRITTEN + "    SpinQuantModifier: {}", "we lack SpinQuantModifier"),
        (WRITTEN + "    SparseGPTModifier: {}", "SparseGPTModifier prunes"),
        (WRITTEN + "    SmoothQuantModifier: {smoothing_strength: 2}", "from 0 to 1"),
        (WRITTEN + "    AWQModifier: {mappings: [3]}", "must name a smooth_layer"),
        (WRITTEN + "      kv_cache_scheme: {num_bits: 8}", "we lack that kv_cache_scheme"),
        (WRITTEN + "      actorder: group", "we lack actorder: group"),
        (WRITTEN.replace("W4A16_ASYM", "W3A16"), "we lack the scheme W3A16"),
        (SAVED.replace("activations: null", "activations: {type: float}"), "we lack the inputs of group_0"),
        (SAVED.replace("activations: null", "activations: {dynamic: true}"), "we lack strategy: tensor"),
        (SAVED.replace("num_bits: 4", "num_bits: 3"), "we lack num_bits: 3"),
        (WRITTEN + "      scheme: W8A16", "scheme is given twice"),
        ("a: [", "line 1: this is not valid YAML"),
        ("a:\N{NO-BREAK SPACE}b\nc: d", "replace its no-break spaces"),
        ("", "it has 0 modifiers"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(ShardwrightError, match=message):
        read(tmp_path, text)


def test_a_python_tag_is_never_run(tmp_path):
    with pytest.raises(ShardwrightError, match="we lack actorder"):
        read(tmp_path, WRITTEN + f"      actorder: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()
