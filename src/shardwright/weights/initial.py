"""Values that no file holds: buffers such as rotary frequencies, and random weights."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.runtime import private, seeds
from shardwright.weights.files import Box

_UNSET = 113  # what NaN is to a float: a whole tensor of it has not been set


def compute(
    model: nn.Module, names: Iterable[str], device: torch.device, optional: Collection[str] = ()
) -> dict[str, Tensor]:
    """Runs the model's own initialization for just these tensors, and returns their values.

    One that is `optional` is left out if the model has no rule for it.
    """
    wanted = {name: model.get_submodule(name.rpartition(".")[0]) for name in names}
    if not wanted:
        return {}
    # Initialisers reach into a module's children, so a tensor's owner and all its ancestors are run. Whatever else
    # they might touch is put on meta meanwhile.
    paths = {".".join(name.split(".")[:depth]) for name in wanted for depth in range(name.count(".") + 1)}
    kept: list[tuple[dict[str, Any], str, Any]] = []
    for path, module in model.named_modules():
        for slots in (private.parameter_slots(module), private.buffer_slots(module)):
            for leaf, tensor in slots.items():
                chosen = f"{path}.{leaf}".lstrip(".") in wanted
                if tensor is not None and (chosen or not tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter)):
                    kept.append((slots, leaf, tensor))
                    # A cast of the whole model must not round rotary frequencies: from_pretrained keeps them float32.
                    dtype = torch.float32 if leaf.endswith("inv_freq") else tensor.dtype
                    unset = torch.nan if tensor.is_floating_point() else False if dtype == torch.bool else _UNSET
                    blank = torch.full(tensor.shape, unset, dtype=dtype, device=device if chosen else "meta")
                    slots[leaf] = nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank
    try:
        with torch.no_grad(), internals.guard_torch_init_functions():
            initialize(model, paths)
        made = {name: getattr(module, name.rpartition(".")[2]).detach() for name, module in wanted.items()}
    finally:
        for slots, leaf, tensor in kept:
            slots[leaf] = tensor
    for name, value in list(made.items()):
        blank_left = value.is_meta or (value.isnan().any() if value.is_floating_point() else (value == _UNSET).all())
        if name in optional and (blank_left or not value.any()):
            del made[name]
        elif blank_left and value.numel():
            raise ShardwrightError(
                f"{name} is not in the checkpoint, and the model has no rule that sets it; build the model with that "
                "tensor off the meta device, and pass it to sw.parallelize or sw.load_checkpoint"
            )
    return made


def initialize(module: nn.Module, paths: set[str] | None = None, path: str = "", owner: Any = None) -> None:
    """Initializes all modules, or those at `paths`, as `from_pretrained` does: each by the innermost model over it."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for name, child in module.named_children():
        below = f"{path}.{name}".lstrip(".")
        if paths is None or below in paths:
            initialize(child, paths, below, owner)
    if owner is not None:
        internals.init_weights(owner, module)
    elif hasattr(module, "reset_parameters"):
        module.reset_parameters()  # type: ignore[operator]


def fill_buffers(model: nn.Module, device: torch.device, refresh: bool = False, saved: bool = True) -> None:
    """Gives values to the buffers on meta that no checkpoint holds, and if `saved`, memory to those that one does.

    With `refresh`, those that have memory are computed again where the model has a rule: `to_empty` leaves garbage.
    """
    in_state = model.state_dict().keys()
    buffers = dict(model.named_buffers(remove_duplicate=False))
    unsaved = [name for name, buffer in buffers.items() if name not in in_state and (buffer.is_meta or refresh)]
    values = compute(
        model, unsaved, torch.device("cpu"), optional=[name for name in unsaved if not buffers[name].is_meta]
    )
    made: dict[Tensor, Tensor] = {}
    for name, buffer in buffers.items():
        path, _, leaf = name.rpartition(".")
        if name in values or (saved and buffer.is_meta):
            value = values[name] if name in values else torch.zeros_like(buffer, device=device)
            value = made.setdefault(buffer, value.to(device if buffer.is_meta else buffer.device))
            private.buffer_slots(model.get_submodule(path))[leaf] = value


class Random:
    """One tensor of a new model. It depends on the seed and its name alone, and so not on the layout."""

    def __init__(self, blank: nn.Module, name: str, like: Tensor, seed: int) -> None:
        self._blank, self._name, self._seed = blank, name, seed
        self.shape, self.dtype = like.shape, like.dtype

    def read_into(self, out: Tensor, box: Box) -> None:
        with seeds.seeded(seeds.derive(self._seed, self._name), out.device):
            out.copy_(compute(self._blank, [self._name], out.device)[self._name][box])
