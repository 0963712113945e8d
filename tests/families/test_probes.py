import os
import subprocess
import sys

import pytest
import torch
import transformers

from shardwright.families.probe.trial import Failed
from shardwright.families.probe.verdicts import probe_chain, probe_packing
from shardwright.families.spec import ModelSpec
from tests.support import tiny

KERNEL = """
def causal_conv1d_fn(x, *args, **kwargs):
    raise RuntimeError("Expected x.is_cuda() to be true")
"""


@pytest.mark.thorough
def test_a_hybrid_is_probed_without_the_gpu_kernels_that_are_installed(tmp_path):
    """Newer releases of transformers look at the device themselves. `make test-versions` has one that does not."""
    (tmp_path / "causal_conv1d.py").write_text(KERNEL)
    tiny.model("mamba").save_pretrained(tmp_path / "model")
    program = "import sys, shardwright as sw; sw.load(sys.argv[1]); assert 'causal_conv1d' in sys.modules"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "model"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_config_whose_heads_differ_by_layer_is_cut_small():
    """As the published Gemma 4 is. Its config refuses to give one count of KV heads."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "head_dim": 16}
    sizes = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
    config = transformers.Gemma4TextConfig(**heads, **sizes, attention_k_eq_v=True, hidden_size_per_layer_input=0)
    with torch.device("meta"):
        model = transformers.Gemma4ForCausalLM(config)
    assert not probe_packing(ModelSpec.of(model)).obstacle


def test_layers_that_share_keys_and_values_are_refused_for_that():
    kinds = ["sliding_attention", "full_attention"] * 2
    config = transformers.Gemma4TextConfig(
        num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2, hidden_size_per_layer_input=0
    )
    with torch.device("meta"):
        model = transformers.Gemma4ForCausalLM(config)
    with pytest.raises(Failed, match="its layers share more than the hidden states"):
        probe_chain(ModelSpec.of(model))
