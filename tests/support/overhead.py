"""Counts a step's operators on an accelerator, other than products, attention and collectives, and their bytes."""

import re
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AutoModelForCausalLM

import shardwright as sw

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 224,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
SIZES |= {"attention_bias": False, "mlp_bias": False}
LEFT_OUT = re.compile(
    r"c10d|profiler|simulated|mm_?$|attention|empty|_unsafe_view|set_$|resize|record_stream|lift_fresh"
)


@dataclass
class Overhead:
    launches: Counter = field(default_factory=Counter)
    moved: Counter = field(default_factory=Counter)  # each tensor that an operator takes or gives counts once

    @property
    def kernels(self):
        return self.launches.total()

    @property
    def bytes(self):
        return self.moved.total()


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = Overhead()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as its local operators
        result, name = func(*args, **(kwargs or {})), func.name().partition(".")[0]
        tensors = {
            id(x): x for x in tree_leaves((args, kwargs, result)) if type(x) in (torch.Tensor, torch.nn.Parameter)
        }
        moved = sum(x.nbytes for x in tensors.values() if not (x.is_cpu or x.is_meta))
        if moved and not (func.is_view or LEFT_OUT.search(name)):
            self.found.launches[name] += 1
            self.found.moved[name] += moved
        return result


class _Attention(torch.autograd.Function):
    """Stands for the one fused kernel that the peer's attention is on a GPU. Its values do not matter."""

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.grads = [torch.empty_like(x) for x in (q, k, v)]
        return torch.empty_like(q)

    @staticmethod
    def backward(ctx, grad):
        return tuple(ctx.grads)


def _peer(folder, device):
    AttentionInterface.register(
        "free", lambda _, q, k, v, *__, **___: (_Attention.apply(q, k, v).transpose(1, 2), None)
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="free", use_kernels=False
    )
    mesh = torch.distributed.init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.to(device).train().model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def of_step(folder, way, length):
    """On each rank: a forward and a backward in bfloat16, under ZeRO-3, of one row a rank."""
    device, ranks = torch.accelerator.current_accelerator(), torch.distributed.get_world_size()
    model = sw.load(folder, "fsdp", "bfloat16").train() if way == "ours" else _peer(folder, device)
    ids = torch.randint(100, (ranks, length), generator=torch.Generator().manual_seed(0))
    for _ in range(2):  # the first tries the kernels
        model.zero_grad()
        with _Counting() as counting:
            if way == "ours":
                sw.forward_backward(model, {"input_ids": ids})
            else:
                row = ids[:1].to(device)
                model(input_ids=row, labels=row, use_cache=False).loss.backward()
    return counting.found
