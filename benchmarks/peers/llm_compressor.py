"""Under torchrun: llm_compressor.py MODEL ROWS OUT DTYPE SCHEME METHOD. ROWS has input_ids. W4A16 is in groups of 64."""

import json
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import onednn  # noqa: F401
import torch
import torch.distributed as dist
from compressed_tensors.offload import init_dist, load_offloaded_model
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.autoround import base as autoround
from llmcompressor.modifiers.gptq import base as gptq
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier
from llmcompressor.pipelines.cache import IntermediatesCache
from transformers import AutoModelForCausalLM, AutoTokenizer

name, rows, out, dtype, scheme, method = sys.argv[1:]
if int(os.environ["WORLD_SIZE"]) > 1:
    init_dist() if torch.cuda.is_available() else dist.init_process_group("gloo")
with load_offloaded_model() if torch.cuda.is_available() else nullcontext():  # it asks for an accelerator
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
tokenizer = AutoTokenizer.from_pretrained(name)
ids = torch.tensor([json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()])
mine = ids[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]
weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
if scheme == "NVFP4A16":
    weights |= {"type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
if method != "autoround":  # which tunes its own ranges
    weights |= {"observer": "imatrix_mse", "observer_kwargs": {"grid": 20, "patience": 5}}
options = {
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    "ignore": ["lm_head", "embed_out"],
}
recipes = {
    "gptq": lambda: [GPTQModifier(**options)],
    "awq": lambda: [AWQModifier(duo_scaling="both"), QuantizationModifier(**options)],
    "autoround": lambda: [AutoRoundModifier(**options, batch_size=8 if torch.cuda.is_available() else 2)],
}
if "PEER_ONEDNN" in os.environ and method == "autoround" and dtype == "float32":  # compiled, it would go through MKL
    torch.compiler.set_stance("force_eager")
if dtype == "float32":  # it would round the blocks' norms and biases to bfloat16, which Pythia does not bear
    autoround.AutoRound = partial(autoround.AutoRound, amp=False)
if not torch.cuda.is_available():
    IntermediatesCache.pin_memory = lambda *_: None  # its AWQ pins memory, which takes an accelerator
    # It takes a CPU's weights to be in memory that the ranks share, and would save only the first rank's results.
    gptq.broadcast_qparams_and_cleanup = partial(gptq.broadcast_qparams_and_cleanup, skip_cpu=False)
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": mine.tolist(), "attention_mask": torch.ones_like(mine).tolist()}),
    recipe=recipes[method](),
    max_seq_length=ids.shape[1],
    num_calibration_samples=len(mine),
    shuffle_calibration_samples=False,
)
model.save_pretrained(out, save_compressed=True)
if int(os.environ["RANK"]) == 0:  # later releases of transformers call GPT-NeoX's head by another name
    config = json.loads((file := Path(out) / "config.json").read_text())
    config["quantization_config"]["ignore"] = options["ignore"]
    file.write_text(json.dumps(config))
if dist.is_initialized():
    dist.destroy_process_group()
