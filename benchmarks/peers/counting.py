"""Counts the launches and the bytes of a step's operators, on tensors that have no values. None of our code is in it.

An operator reads each input once and writes each output once. One that gathers or scatters rows moves only those.
Matmuls, attention, the delta rule and collectives are left out, but a matmul that adds to a matrix reads that matrix.
"""

import ast
import math
import re
from collections import Counter
from functools import cache

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LEFT_OUT = re.compile(r"c10d|profiler|prim::|mm_?$|attention|empty|_unsafe_view|set_$|resize|record_stream|lift_fresh")
READS_NOTHING = re.compile(r"_like$|::new_|::(fill|zero)_$")
GATHERS = re.compile(r"::(index|index_select|embedding|gather)$")
SCATTERS = re.compile(r"::(index_add|index_copy|index_put|index_fill|scatter|scatter_add)_$")


def size(nested):
    """Of the tensors in it. An expanded dimension counts once."""
    tensors = (x for x in tree_leaves(nested) if isinstance(x, torch.Tensor))
    return sum(
        x.itemsize * math.prod(n if step else min(n, 1) for n, step in zip(x.shape, x.stride(), strict=True))
        for x in tensors
    )


@cache
def pointers(source):
    """The names of a Triton kernel's arguments that it reads through, and of those that it writes through."""
    tree, aliases, reads, writes = ast.parse(source), {}, set(), set()

    def roots(node):
        if isinstance(node, ast.BinOp):
            return roots(node.left) | roots(node.right)
        return {node.id} | aliases.get(node.id, set()) if isinstance(node, ast.Name) else set()

    for node in sorted((x for x in ast.walk(tree) if isinstance(x, ast.Assign | ast.Call)), key=lambda x: x.lineno):
        if isinstance(node, ast.Assign):
            aliases[ast.unparse(node.targets[0])] = roots(node.value)
        elif node.args and re.match(r"tl\.(store|atomic)", name := ast.unparse(node.func)):
            writes |= roots(node.args[0])
        elif node.args and (name == "tl.load" or not name.startswith("tl.")):
            reads |= roots(node.args[0])
    return reads, writes


class Counting(TorchDispatchMode):
    def __init__(self, counted=lambda x: True, item=None):
        """`counted` says which tensors are on the device. `item` answers a request for a tensor's value."""
        super().__init__()
        self.launches, self.moved, self._counted, self._item = Counter(), Counter(), counted, item

    def add(self, name, moved):
        if moved:
            self.launches[name] += 1
            self.moved[name] += moved

    def triton(self, kernel, args, constants):
        if "tl.dot" not in kernel.src:
            reads, writes = pointers(kernel.src)
            given = dict(zip(kernel.arg_names, args, strict=False)) | constants
            times = {name: max(1, (name in reads) + (name in writes)) for name in given}
            name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}"
            self.add(name, sum(size(x) * times[name] for name, x in given.items()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as its local operators
        kwargs, name = kwargs or {}, func.name().partition(".")[0]
        if name == "aten::_local_scalar_dense" and self._item:
            return self._item(*args)
        result = func(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if func.is_view or not any(map(self._counted, tensors)):
            return result
        if re.search(r"::addmm_?$", name) and args[0].ndim == 2:
            self.moved[name] += size(args[0])
        elif not LEFT_OUT.search(name):
            self.add(name, _moved(name, args, kwargs.get("out", result), result))
        return result


def _moved(name, args, out, result):
    if re.search(r"::(_foreach_)?copy_$", name):
        return size(args)
    if name == "fsdp::all_gather_copy_in":  # it writes only this rank's part
        return 2 * size(args[0])
    if SCATTERS.search(name):
        return size(args[1:]) + 2 * size(args[-1])
    if GATHERS.search(name):
        return size(args[1:]) + min(size(args[0]), size(out)) + size(out)
    if "_embedding_bag" in name:
        out = result[0]
    return size(out) + (0 if READS_NOTHING.search(name) else size(args))


class Kernel(torch.autograd.Function):
    """Stands for a fused kernel, whose output is like its first input. If it has a name, its bytes count."""

    @staticmethod
    def forward(ctx, counting, name, *inputs):
        ctx.inputs, ctx.add = [x.detach() for x in inputs], lambda *x: name and counting.add(name, size(x))
        ctx.add(inputs, out := torch.empty_like(inputs[0]))
        return out

    @staticmethod
    def backward(ctx, grad):
        ctx.add(grad, ctx.inputs, grads := [torch.empty_like(x) for x in ctx.inputs])
        return None, None, *grads


def delta_rule(q, k, v, g, beta, **_):
    """Stands for fla's, which makes its inputs contiguous."""
    return Kernel.apply(None, "", *(x.contiguous() for x in (v, q, k, g, beta))), None
