"""Our outputs through llama.cpp's converter and in its server, against plain transformers on the same folder."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from shardwright.models import serving
from tests.jobs.quantize.test_quantize import STORED
from tests.servers import plain
from tests.servers.outputs import NEW_TOKENS, TEXT, documents

FLOAT32 = 1e-3  # the limit on the mean gap in a log-probability, with both programs in float32
ADD_TOKENS = "--add-tokens", ",".join(NEW_TOKENS)


def compared(server, folder, base, adapter=None):
    """The server's log-probabilities of its likeliest tokens, and transformers' in our output and in the original."""
    ids = documents()[0][:32]
    tops = server.likeliest(ids)
    tokens, found = (torch.tensor([list(part(top)) for top in tops]) for part in (dict.keys, dict.values))
    (expected,), (original,) = plain.distributions(folder, [ids], adapter), plain.distributions(base, [ids])
    known = tokens < original.shape[1]  # the original lacks added tokens
    return found[known], expected.gather(1, tokens)[known], original.gather(1, tokens * known)[known]


@pytest.mark.parametrize(
    ("name", "options"), [("smol", ()), ("smol", ADD_TOKENS), ("qwen3_moe", ()), ("qwen3_5", ()), ("qwen3_5_moe", ())]
)
def test_a_fine_tune(llama, outputs, assert_served, tmp_path, name, options):
    folder, _ = outputs.trained(name, *options)
    draft = ["--no-mtp"] if name.startswith("qwen3_5") else []  # the tiny ones lack the published draft head
    with llama.serving(llama.convert(folder, tmp_path / "model.gguf", *draft)) as server:
        assert_served(*compared(server, folder, outputs.base(name)), FLOAT32)
        text = TEXT[:80].join(NEW_TOKENS)
        assert server.tokenize(text) == AutoTokenizer.from_pretrained(folder)(text)["input_ids"]


# transformers decodes experts in their stored type, and the converter in float32.
@pytest.mark.parametrize("name", ["smol", "qwen3_moe-float32"])
def test_w4a16(llama, outputs, assert_served, tmp_path, name):
    folder = outputs.quantized(name, "W4A16")
    with llama.serving(llama.convert(folder, tmp_path / "model.gguf")) as server:
        assert_served(*compared(server, folder, outputs.base(name)), FLOAT32)


def test_an_adapter(llama, outputs, assert_served, tmp_path):
    base, (adapter, _) = outputs.base("smol"), outputs.trained("smol", "--lora", 8)
    file = llama.convert_adapter(adapter, base, tmp_path / "adapter.gguf")
    with llama.serving(llama.convert(base, tmp_path / "model.gguf"), "--lora", file) as server:
        assert_served(*compared(server, base, base, adapter), FLOAT32)


def test_the_converters_transformers_reads_a_tokenizer_of_no_family_with_named_tokens(llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(STORED / "runs-1" / "tokenizer", image_token="<image>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<call>"]})
    serving.save_tokenizer(tokenizer, tmp_path)
    script = """import json, sys, transformers
found = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
print(json.dumps([found(sys.argv[2])["input_ids"], found.image_token_id, sorted(found.all_special_ids)]))"""
    text = "tide<call> and <image>"
    expected = [tokenizer(text)["input_ids"], tokenizer.image_token_id, sorted(tokenizer.all_special_ids)]
    assert json.loads(llama.run_python("-c", script, tmp_path, text)) == expected
