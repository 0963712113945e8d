"""Finds a sharding map for a plain module with no ranks up, and then proves it on two."""

import torch
from torch import nn

import shardwright as sw

torch.manual_seed(0)
module = nn.Sequential(nn.Linear(512, 8192), nn.GELU(), nn.Linear(8192, 512))
inputs = torch.randn(128, 512)


def main():
    return sw.check(module, sharding_map="map.json", inputs=inputs, mode="correctness").passed


if __name__ == "__main__":
    found = sw.autoshard(module, inputs, mesh=[2], hardware="a100")
    found.save("map.json")
    print(found.parameters)
    print(sw.launch(main, ranks=2))
