"""Fills a model that you built on meta and wrapped yourself; each rank reads its slices: own_fsdp2_model.py [MODEL]"""

import sys

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import shardwright as sw

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def main():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module)
    sw.load_checkpoint(model, name)
    ids = torch.arange(100, 116, device=model.device)[None]
    return model(ids, labels=ids).loss.item()


if __name__ == "__main__":
    print(sw.launch(main, ranks=2))
