"""Traces a module on fake tensors, with a marker node wherever a map can redistribute a tensor."""

import operator
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError, brief
from shardwright.families.internals import Conv1D
from shardwright.runtime import private
from shardwright.runtime.patching import wrap_forward


@torch.library.custom_op("shardwright::mark", mutates_args=())
def _mark(x: Tensor, index: int) -> Tensor:
    return x.clone()


@_mark.register_fake
def _(x: Tensor, index: int) -> Tensor:
    return torch.empty_like(x)


@dataclass(eq=False)
class Node:
    """A node of the traced graph: a parameter, an input, an output, an operator or a marker."""

    kind: str  # "parameter", "input", "enter", "leave", "output", or the name of an operator
    value: Any  # a fake tensor, or a list of them
    inputs: list["Node"] = field(default_factory=list)
    args: dict[str, Any] = field(default_factory=dict)  # by name, with nodes for tensors
    names: list[str] = field(default_factory=list)  # of the parameter, or of the modules that the marker is for
    needs_grad: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the node's output, or of its first output if it has several."""
        return tuple((self.value[0] if isinstance(self.value, list | tuple) else self.value).shape)

    @property
    def nbytes(self) -> int:
        """The unsharded size of all the node's outputs."""
        return sum(x.numel() * x.element_size() for x in private.leaves(self.value) if isinstance(x, Tensor))


def arguments(module: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Converts example inputs (a tensor, a tuple or a dict) into `args` and `kwargs` for the module.

    A transformers model is given `use_cache=False`, unless the inputs say otherwise.
    """
    args, kwargs = (
        ((), dict(inputs))
        if isinstance(inputs, Mapping)
        else (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
    )
    if hasattr(getattr(module, "config", None), "use_cache") and "use_cache" in signature(module.forward).parameters:
        kwargs.setdefault("use_cache", False)
    return args, kwargs


def _marking(module: nn.Module, hooks: ExitStack) -> list[tuple[str, list[str]]]:
    """Marks the first input and the output of each module that has parameters and no children."""
    marks: list[tuple[str, list[str]]] = []
    entered: dict[Tensor, tuple[Tensor, list[str]]] = {}

    def marked(x: Tensor, kind: str) -> tuple[Tensor, list[str]]:
        marks.append((kind, []))
        return _mark(x, len(marks) - 1), marks[-1][1]

    def enter(name: str, _: nn.Module, args: tuple[Any, ...]) -> Any:
        if not args or not isinstance(args[0], Tensor):
            return None
        x, names = entered[args[0]] = entered.get(args[0]) or marked(args[0], "enter")
        names.append(name)
        return x, *args[1:]

    def leave(name: str, _: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return None
        x, names = marked(output, "leave")
        names.append(name)
        return x

    for name, part in module.named_modules():
        if name and any(True for _ in part.parameters(recurse=False)) and not any(True for _ in part.children()):
            hooks.enter_context(part.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(part.register_forward_hook(partial(leave, name)))
        if isinstance(part, Conv1D):
            hooks.enter_context(wrap_forward(part, lambda _, x, m=part: nn.functional.linear(x, m.weight.t(), m.bias)))
    return marks


def trace(module: nn.Module, inputs: Any) -> list[Node]:
    """Traces a module with `torch.export`, and returns its parameters, then the other nodes in execution order.

    The module may be on the meta device. Operators that no output depends on are dropped.
    """
    args, kwargs = arguments(module, inputs)
    device = next((p.device for p in module.parameters()), None)
    args, kwargs = private.map_tensors(lambda x: x.to(device), (args, kwargs))
    with ExitStack() as hooks, warnings.catch_warnings(action="ignore"):
        marks = _marking(module, hooks)
        try:
            program = torch.export.export(module, args, kwargs, strict=False)
        except Exception as error:  # whatever the module's own code raises
            raise ShardwrightError(
                f"torch.export cannot trace {type(module).__name__} on these inputs ({brief(error)}); "
                f"check the inputs, or write a map by hand"
            ) from None
    named, nodes = program.graph_signature.inputs_to_parameters, {}
    parameters = {
        p: Node("parameter", p, names=[name], needs_grad=p.requires_grad) for name, p in module.named_parameters()
    }
    for fx in program.graph.nodes:
        value = fx.meta.get("val")
        if fx.name in named:
            nodes[fx] = parameters[module.get_parameter(named[fx.name])]
            continue
        node = nodes[fx] = Node(
            "input" if fx.op != "output" else "output", value, [nodes[x] for x in fx.all_input_nodes]
        )
        floating = any(isinstance(x, Tensor) and x.is_floating_point() for x in private.leaves(value))
        node.needs_grad = floating and any(x.needs_grad for x in node.inputs)
        if fx.op == "placeholder":
            node.needs_grad = bool(getattr(value, "requires_grad", False))
        elif fx.op == "call_function":
            node.kind = (
                "item" if fx.target is operator.getitem else getattr(fx.target, "__name__", "").partition(".")[0]
            )
            names = (
                private.aliased_arguments(fx.target)[0] if hasattr(fx.target, "overloadpacket") else ["self", "index"]
            )
            node.args = dict(torch.fx.node.map_arg(dict(zip(names, fx.args, strict=False)) | fx.kwargs, nodes.get))  # type: ignore[arg-type]
            node.needs_grad &= node.kind != "detach"
            if node.kind == "mark":
                node.kind, node.names = marks[node.args["index"]]
            weight = node.args.get("weight")
            if (
                node.kind == "linear"
                and weight is not None
                and weight.kind == "t"
                and weight.inputs[0].kind == "parameter"
            ):
                node.args |= {"weight": weight.inputs[0], "transposed": True}
                node.inputs = [weight.inputs[0] if x is weight else x for x in node.inputs]
    used = {x for node in reversed(nodes.values()) if node.kind == "output" for x in (node, *node.inputs)}
    for node in reversed(nodes.values()):
        used.update(node.inputs if node in used else ())
    return [
        node
        for node in dict.fromkeys([*parameters.values(), *nodes.values()])
        if node in used or node.kind == "parameter"
    ]
