from dataclasses import replace

import pytest

from shardwright.errors import ShardwrightError
from shardwright.quantize import recipe
from shardwright.quantize.settings import Recipe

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
    expected = Recipe(symmetric=False, ignore=("lm_head", "re:.*gate$"), damping=0.1)
    assert read(tmp_path, WRITTEN.replace("\n", "\r\n"), encoding) == expected
    assert read(tmp_path, SAVED, encoding) == Recipe(group_size=32)
    assert read(tmp_path, SAVED.replace("bits: 4", "bits: '4'"), encoding) == Recipe(group_size=32)


@pytest.mark.parametrize(
    "ours", [Recipe(group_size=64, ordered=False), Recipe("rtn", 8, group_size="channel", searched=False)]
)
def test_the_recipe_that_we_write_reads_back(tmp_path, ours):
    assert read(tmp_path, recipe.text(ours, ["lm_head"])) == replace(ours, ignore=("lm_head",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WRITTEN + "    SmoothQuantModifier: {}", "we lack SmoothQuantModifier"),
        (WRITTEN + "      kv_cache_scheme: {num_bits: 8}", "we lack the option kv_cache_scheme"),
        (WRITTEN + "      actorder: group", "we lack actorder: group"),
        (WRITTEN.replace("W4A16_ASYM", "W8A8"), "we lack the scheme W8A8"),
        (SAVED.replace("activations: null", "activations: {num_bits: 8}"), "we lack the option input_activations"),
        (SAVED.replace("num_bits: 4", "num_bits: 3"), "we lack num_bits: 3"),
        (WRITTEN + "      scheme: W8A16", "scheme is given twice"),
        ("a: [", "line 1: this is not valid YAML"),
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
