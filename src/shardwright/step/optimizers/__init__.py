"""Optimizers that take the same steps under any layout, and that any other layout resumes."""

import torch
from torch import nn

from shardwright.config.train import OptimizerOptions
from shardwright.families.spec import is_stacked
from shardwright.parallel.param import Param
from shardwright.parallel.state import ParallelState
from shardwright.step.optimizers.eight_bit import AdamW8bit
from shardwright.step.optimizers.muon import Muon

SMALLEST_8_BIT = 4096  # values in a parameter, as in bitsandbytes


def make(state: ParallelState, name: str, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """Makes the optimizer of this name for a laid-out model.

    All ranks call it. The second group, of norms and biases, is the one that is not decayed.
    """
    OptimizerOptions.verify(optimizer=name, learning_rate=lr, weight_decay=weight_decay)
    trained = [param for param in state.params if param.parameter.requires_grad]
    takes = {"muon": _is_hidden_matrix, "adamw8bit": _is_large}.get(name)
    special = dict.fromkeys(param for param in trained if takes and takes(state, param))
    rest = [param.parameter for param in trained if param not in special]
    groups = [
        {"params": [p for p in rest if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in rest if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if takes is None:
        return torch.optim.AdamW(groups, lr, fused=True)
    return (Muon if name == "muon" else AdamW8bit)(state.mesh, groups, list(special), lr, weight_decay)


def _is_table(param: Param) -> bool:
    return any(isinstance(module, nn.Embedding) for module, _ in param.owners)


def _is_hidden_matrix(state: ParallelState, param: Param) -> bool:
    """Not a router's: its gradient's rows sum to zero, and orthogonalizing would blow up their rounding error."""
    routers = tuple(f"{name}." for layer in state.spec.layers.values() for name in layer.routers)
    is_stack = len(param.shape) == 3 and is_stacked(param.owners[0][0])
    is_matrix = len(param.shape) == 2 and min(param.shape) > 1 and not param.name.endswith("bias")
    inside = param.name.startswith(tuple(f"{name}." for name in state.spec.blocks))
    return inside and (is_stack or is_matrix) and not (_is_table(param) or param.name.startswith(routers))


def _is_large(state: ParallelState, param: Param) -> bool:
    """An embedding's rows get gradients of very different sizes, which 8 bits do not hold."""
    is_tied = param.stages is not None
    return len(param.shape) > 1 and param.shape.numel() >= SMALLEST_8_BIT and not (_is_table(param) or is_tied)
