"""Modules for sharding maps, and what it means for one to be equal."""

import copy

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import shardwright as sw
from tests.support import tiny
from tests.support.equal import assert_close, whole
from tests.support.traffic import Traffic


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x)))


class Stack(nn.Module):
    def __init__(self, width=6, inner=9, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Block(width, inner) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def transformer(family, **more):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "vocab_size": 132,
    }
    sizes |= {"llama": {"num_key_value_heads": 2}, "gpt2": {"n_inner": 64}}.get(family, {})
    kind = transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM
    return tiny.randomize(kind.from_config(tiny.config(family, **sizes | more))).eval()


def backward(module, inputs):
    output = module(**inputs) if isinstance(inputs, dict) else module(inputs)
    found = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor)]
    sum((x * torch.arange(x.numel()).view_as(x).sin()).sum() for x in found).backward()
    return found


def assert_mapped_equal(reference, inputs, sharding_map, mesh):
    """Returns the bytes that this rank sent."""
    reference = copy.deepcopy(reference)
    module = sw.distribute(copy.deepcopy(reference), sharding_map, mesh)
    with Traffic() as traffic:
        outputs = backward(module, inputs)
    for ours, theirs in zip(outputs, backward(reference, inputs), strict=True):
        assert_close(ours, theirs, "an output")
    floor = 1e-6 * max(p.grad.norm() for p in reference.parameters())
    for name, parameter in module.named_parameters():
        assert parameter.grad.placements == parameter.placements, name
        assert_close(whole(parameter.grad), reference.get_parameter(name).grad, name, floor=floor)
    torch.optim.AdamW(module.parameters(), foreach=True).step()
    return dict(traffic.sent)
