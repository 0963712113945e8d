"""The saved model is the one that the report describes, and saving it harms nothing else."""

import resource

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwright as sw
from shardwright.errors import WriteError
from tests.jobs.quantize.test_formats import SIZES
from tests.jobs.quantize.test_quantize import SIZES as OTHER_SIZES
from tests.jobs.quantize.test_quantize import STORED, assert_same, quantize, rows, stopped, tensors
from tests.support import oracle, tiny
from tests.support.equal import assert_close


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        # transformers dequantizes it as it loads, and then rounds no activation
        ("falcon", OTHER_SIZES["falcon"], {"scheme": "W4A8"}),
        # it does so in bfloat16, which shows at 8 bits
        ("falcon", OTHER_SIZES["falcon"], {"scheme": "W8A16"}),
        # smoothing rounds the biases, and the weights that it scales but that stay unquantized
        ("llama", SIZES, {"scheme": "W8A16", "method": "awq+gptq", "ignore": ["v_proj", "o_proj"], "group_size": 8}),
    ],
)
def test_the_kl_is_that_of_the_saved_model_in_transformers(tmp_path, family, sizes, options):
    tiny.model(family, **sizes, num_hidden_layers=1).bfloat16().save_pretrained(tmp_path / "model")
    report = quantize(tmp_path / "model", tmp_path / "out", rows(6), samples=2, held_out=4, **options)
    kl = oracle.divergence(oracle.load(tmp_path / "model"), oracle.load_whole(tmp_path / "out"), tiny.ids(6, 32)[2:])
    assert report.kl == pytest.approx(kl, rel=1e-3)


def test_4_bit_floats_run_in_the_type_that_transformers_loads_by_default(tmp_path):
    sw.quantize(STORED / "model", out=tmp_path, scheme="NVFP4A16", method="rtn")
    ids = tiny.ids(2, 9)
    found = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    assert_close(found.float(), oracle.load_decoded(tmp_path)(ids).logits, "logits", tolerance=0.03)


def test_a_resume_does_not_replace_a_model_that_was_saved_there_since(tmp_path):
    stopped(STORED / "model", tmp_path, "rtn")
    oracle.load(STORED / "model").save_pretrained(tmp_path)
    with pytest.raises(sw.ShardwrightError, match=r"already holds a model; .* pass --overwrite"):
        quantize(STORED / "model", tmp_path, method="rtn", resume=True)
    assert_same(STORED / "model", tmp_path)
    quantize(STORED / "model", tmp_path, method="rtn", resume=True, overwrite=True)
    assert any(x.dtype == torch.int32 for x in tensors(tmp_path).values())


def test_a_full_disk_is_a_message_and_the_run_resumes(tmp_path):
    """Each block's file fits under the limit, and the embedding's does not."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, before[1]))
    try:
        with pytest.raises(WriteError, match=r"cannot write to .* make room there"):
            sw.quantize(STORED / "model", out=tmp_path, method="rtn")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    sw.quantize(STORED / "model", out=tmp_path, method="rtn", resume=True)
    oracle.load_whole(tmp_path)
