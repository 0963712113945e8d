"""Under torchrun: llm_compressor.py MODEL TEXT SAMPLES LENGTH OUT DTYPE OBSERVER. W4A16 in groups of 64."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from compressed_tensors.offload import init_dist, load_offloaded_model
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

name, text, samples, length, out, dtype, observer = sys.argv[1:]
if int(os.environ["WORLD_SIZE"]) > 1:
    init_dist() if torch.cuda.is_available() else dist.init_process_group("gloo")
with load_offloaded_model() if torch.cuda.is_available() else nullcontext():  # it asks for an accelerator
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer(Path(text).read_text(), add_special_tokens=False, return_tensors="pt").input_ids[0]
mine = ids[: int(samples) * int(length)].view(int(samples), -1)[
    int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])
]
weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
if observer != "default":
    weights["observer"] = observer
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": mine.tolist(), "attention_mask": torch.ones_like(mine).tolist()}),
    recipe=GPTQModifier(config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]),
    max_seq_length=int(length),
    num_calibration_samples=len(mine),
    shuffle_calibration_samples=False,
)
model.save_pretrained(out, save_compressed=True)
if dist.is_initialized():
    dist.destroy_process_group()
