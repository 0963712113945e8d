"""A tensor whose values stay on disk. Operations read it afresh; writing to it, or viewing it, first maps a copy."""

from typing import Any, Protocol

import torch
from torch import Tensor

from shardwright.runtime import private

Box = tuple[slice, ...]


class Backing(Protocol):
    """The stored values behind a `LazyTensor`."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read_into(self, out: Tensor, box: Box) -> None:
        """Reads the slice `box` into `out`."""

    def writable(self) -> Tensor:
        """Returns a memory-mapped copy, which holds the values from then on."""


class LazyTensor(Tensor):
    """A CPU tensor without storage, whose values are read from disk by each operation."""

    backing: Backing
    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, backing: Backing) -> "LazyTensor":  # type: ignore[no-untyped-def]
        tensor = private.tensor_without_storage(cls, backing.shape, backing.dtype)
        tensor.backing = backing
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(on disk, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].backing)
        names, aliased = private.aliased_arguments(func)

        def real(name: str, x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [real(name, item) for item in x]
            if not isinstance(x, cls):
                return x
            return x.backing.writable() if name in aliased else brought(x, torch.device("cpu"), x.dtype)

        return func(*map(real, names, args), **{name: real(name, x) for name, x in (kwargs or {}).items()})


def brought(tensor: Tensor, device: torch.device, dtype: torch.dtype, box: Box | None = None) -> Tensor:
    """Returns the slice `box` of a lazy or an ordinary tensor, on `device` and in `dtype`.

    It copies only if it must.
    """
    if not isinstance(tensor, LazyTensor):
        return (tensor.detach() if box is None else tensor.detach()[box]).to(device, dtype)
    box = tuple(slice(0, size) for size in tensor.shape) if box is None else box
    out = torch.empty([part.stop - part.start for part in box], dtype=dtype, device=device)
    tensor.backing.read_into(out, box)
    return out
