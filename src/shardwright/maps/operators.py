"""Runs torch's functions on a mix of plain tensors and DTensors, with the same result as on one device.

The functions in PROPAGATED use DTensor's sharding propagation. Linear layers, embeddings, layer norms, attention and
dropout run on local shards, in a way that depends on their operands' placements. For any other function the operands
are gathered first, which is logged.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwright.errors import ShardwrightError
from shardwright.maps.format import Placements
from shardwright.maps.moves import (
    from_local_shard,
    local_shard,
    move,
    placements_of,
    reduce_partials,
    whole,
    without_partials,
)
from shardwright.runtime import private, seeds
from shardwright.runtime.logs import log
from shardwright.runtime.partition import chunk

POINTWISE = {
    *"add sub rsub mul div truediv pow neg abs exp log sqrt rsqrt square tanh sigmoid erf sin cos clamp".split(),
    *"relu gelu silu leaky_relu softplus where masked_fill to float type_as clone contiguous detach alias".split(),
}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
REORDERS = {"transpose", "permute", "t"}
CUTS = {"slice", "select", "narrow", "split", "split_with_sizes", "chunk"}
ALONG_A_DIM = CUTS | {"softmax", "log_softmax", "sum", "mean", "cat"}
PROPAGATED = POINTWISE | RESHAPES | REORDERS | ALONG_A_DIM | {"expand", "matmul", "bmm", "getitem"}
QUERIES = {
    "size",
    "dim",
    "numel",
    "stride",
    "len",
    "hash",
    "repr",
    "element_size",
    "register_hook",
    "retain_grad",
    "get",
    "set",
}
QUERIES |= {"to_local", "full_tensor", "redistribute", "is_contiguous", "is_floating_point", "requires_grad"}
R, P = Replicate(), Partial()


def _name(func: Any) -> tuple[str, bool]:
    """Returns a function's name without underscores or in-place marks, and whether it writes to its first argument."""
    name = getattr(func, "__name__", "")
    bare = name.strip("_")
    if name.startswith("__") and bare[1:] in ("add", "sub", "mul", "div", "truediv", "pow", "matmul"):
        return bare[1:], bare[0] == "i"
    return bare, name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _is_even(x: Tensor) -> bool:
    """Whether all of a tensor's shards have the same size, and its placements are of the three plain kinds."""
    return not isinstance(x, DTensor) or (
        all(type(p) in (Shard, Replicate, Partial) for p in x.placements)
        and all(size % _shard_count(x.placements, x.device_mesh, dim) == 0 for dim, size in enumerate(x.shape))
    )


def _shard_count(placements: Sequence[Any], mesh: DeviceMesh, dim: int) -> int:
    """Returns the number of shards that `dim` is split into."""
    return torch.Size(count for count, p in zip(mesh.shape, placements, strict=True) if p == Shard(dim)).numel()


class Operators(TorchFunctionMode):
    """Intercepts torch's functions during a sharded module's forward pass, and runs each as described above."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh, self.depth, self.paused = mesh, 0, False
        self._coordinate = mesh.get_coordinate() or ()
        self._logged: set[str] = set()
        self._local: dict[Any, Callable[..., Tensor]] = {
            functional.linear: self.linear,
            functional.embedding: self._embedding,
            functional.layer_norm: self._layer_norm,
            functional.scaled_dot_product_attention: self._attention,
            functional.dropout: self._dropout,
        }
        self.forget()

    def forget(self) -> None:
        """Clears what was cached during a forward pass."""
        # Layers that read one tensor, as Q, K and V do, share one redistribution of it.
        self._made = WeakIdKeyDictionary()
        self._origins = WeakIdKeyDictionary()
        self._copies = WeakIdKeyDictionary()

    def _once(self, x: Tensor, key: object, make: Callable[[], Tensor]) -> Tensor:
        """Caches `make()` for each tensor and key, so that a redistribution and its backward run once."""
        if not (torch.is_grad_enabled() and x.requires_grad):
            return make()
        made, key = self._made.setdefault(x, {}), (key, private.write_count(x))
        if key not in made:
            made[key] = make()
        return made[key]

    def pin(self, x: Tensor, target: Placements, is_input: bool) -> Tensor:
        """Redistributes a module's input or output to the placements that the map gives it."""
        moved = self._once(x, target, lambda: move(x, self.mesh, target))
        if is_input and moved is not x:
            self._origins[moved] = x
        return moved

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, writes = _name(func)
        if self.paused or name in QUERIES:
            return func(*args, **kwargs)
        writes = writes or bool(kwargs.get("inplace"))
        if writes and args and isinstance(args[0], Tensor) and args[0] in self._copies:
            raise ShardwrightError(
                f"{name} writes to a gathered view of a sharded tensor; replicate that module's input in the map"
            )
        if not any(isinstance(x, DTensor) for x in private.leaves((args, kwargs))):
            return func(*args, **kwargs)
        if func in self._local and (found := self._local[func](*args, **kwargs)) is not NotImplemented:
            return found
        first = args[0] if args else None
        args, kwargs = private.map_tensors(lambda x: reduce_partials(x, self.mesh), (args, kwargs))
        sharded = any(isinstance(x, DTensor) for x in private.leaves((args, kwargs)))
        if (
            sharded
            and name in PROPAGATED
            and not writes
            and (found := self._propagated(func, name, args, kwargs)) is not None
        ):
            return found
        if sharded and name not in self._logged:
            self._logged.add(name)
            log.info(f"{name} cannot work on the shards that it meets under this map, so it gets whole tensors")
        args, kwargs = private.map_tensors(whole, (args, kwargs))
        if writes and isinstance(first, DTensor):
            func(changed := args[0].clone(), *args[1:], **kwargs)
            return first.copy_(self._distributed(move(changed, self.mesh, first.placements)))
        result = func(*args, **kwargs)
        for x in private.leaves(result):
            if sharded and isinstance(x, Tensor) and private.is_view(x):
                self._copies[x] = True
        return result

    def _distributed(self, x: Tensor) -> Tensor:
        return x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, placements_of(x, self.mesh))

    def _propagated(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Runs `func` through DTensor. Returns None if it cannot, or could only with uneven or strided shards."""
        if name == "cat":  # a cache starts as an empty vector
            args = [x for x in args[0] if x.shape != (0,)], *args[1:]
        tensors = [x for x in private.leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not (name in POINTWISE or all(map(_is_even, tensors))) or (name == "getitem" and len(tensors) > 1):
            return None

        def operand(x: Tensor) -> Tensor:
            if len(tensors) == 1 or not x.requires_grad:
                return self._distributed(x)
            return _ReducesGradient.apply(x, self.mesh)

        args, kwargs = private.map_tensors(operand, (args, kwargs))
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, NotImplementedError, AssertionError):
            return None
        found = [x for x in private.leaves(result) if isinstance(x, DTensor)]
        if not all(
            (name in POINTWISE or _is_even(x)) and all(p == P or not p.is_partial() for p in x.placements)
            for x in found
        ):
            if not all(p.is_replicate() or p.is_partial() for x in found for p in x.placements):
                return None
            return private.map_tensors(DTensor.full_tensor, result)  # type: ignore[arg-type]  # a mean, left as a partial average
        return private.map_tensors(lambda x: reduce_partials(x, self.mesh), result)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor:
        """Runs a linear layer on local shards.

        On each mesh axis it is data parallel, column parallel, row parallel or replicated, depending on the placements
        of the input and the weight. `transposed` is for GPT-2's Conv1D, whose weight is (inputs, outputs).
        """
        if weight.ndim != 2:
            return NotImplemented
        mesh, last, rows, columns = self.mesh, Shard(input.ndim - 1), Shard(int(transposed)), Shard(int(not transposed))
        ways: list[
            Placements
        ] = []  # for each axis: the input and its gradient; the weight and its; the bias and its; the output
        for given, stored in zip(
            without_partials(placements_of(input, mesh)), placements_of(weight, mesh), strict=True
        ):
            if given.is_shard() and given != last:
                ways.append((given, given, R, P, R, P, given))
            elif stored == rows:
                ways.append((R, P, rows, rows, Shard(0), Shard(0), last))
            else:
                ways.append((last, last, columns, columns, R, R, P) if last == given or stored == columns else (R,) * 7)
        x, dx, w, dw, b, db, out = zip(*ways, strict=True)
        # Start from the tensor before the map gathered it, so that the backward is a reduce-scatter.
        origin = self._origins.get(input) if placements_of(input, mesh) == x else None
        source, known = (input, None) if origin is None else (origin, input)
        local, matrix = (
            self._once(input, (x, dx), lambda: local_shard(source, mesh, x, dx, known)),
            local_shard(weight, mesh, w, dw),
        )
        bias = None if bias is None else local_shard(bias, mesh, b, db)
        if bias is not None and any(index for index, p in zip(self._coordinate, out, strict=True) if p == P):
            bias = bias - bias.detach()  # outputs are summed, so one rank adds it
        result = functional.linear(local, matrix.T if transposed else matrix, bias)
        return from_local_shard(result, mesh, out, (*input.shape[:-1], weight.shape[rows.dim]))

    def _embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        if max_norm is not None or sparse:
            raise ShardwrightError(
                "an embedding with max_norm or sparse gradients cannot be distributed; turn that off"
            )
        if scale_grad_by_freq:
            return NotImplemented
        mesh, ways, own = self.mesh, [], range(len(weight))
        for axis, (given, stored) in enumerate(
            zip(placements_of(input, mesh), placements_of(weight, mesh), strict=True)
        ):
            made = P if stored == Shard(0) else Shard(input.ndim) if stored.is_shard() else R
            ways.append((given, R, P, given) if given.is_shard() else (R, stored, stored, made))
            if ways[-1][3] == P:
                mine = chunk(len(own), mesh.size(axis), self._coordinate[axis])
                own = own[mine.start : mine.stop]
        x, w, dw, out = zip(*ways, strict=True)
        ids, table = local_shard(input, mesh, x), local_shard(weight, mesh, w, dw)
        padding = (
            None
            if padding_idx is None or padding_idx % len(weight) not in own
            else own.index(padding_idx % len(weight))
        )
        if len(own) == len(weight):
            found = functional.embedding(ids, table, padding)
        else:
            foreign = (ids < own.start) | (ids >= own.stop)
            table = table if own else functional.pad(table, (0, 0, 0, 1))
            found = functional.embedding((ids - own.start).masked_fill(foreign, 0), table, padding).masked_fill(
                foreign[..., None], 0
            )
        return from_local_shard(found, mesh, out, (*input.shape, weight.shape[1]))

    def _leading(self, x: Tensor, dims: int) -> Placements:
        return tuple(p if isinstance(p, Shard) and p.dim < dims else R for p in placements_of(x, self.mesh))

    def _layer_norm(
        self,
        input: Tensor,
        normalized_shape: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        mesh, x = self.mesh, self._leading(input, input.ndim - len(normalized_shape))
        grad = tuple(P if p.is_shard() else R for p in x)
        weight, bias = (None if p is None else local_shard(p, mesh, (R,) * mesh.ndim, grad) for p in (weight, bias))
        return from_local_shard(
            functional.layer_norm(local_shard(input, mesh, x), normalized_shape, weight, bias, eps),
            mesh,
            x,
            input.shape,
        )

    def _seeded(self, placements: Placements, active: Any) -> Any:
        """Seeds dropout so that replicas draw the same mask, and different shards draw different ones."""
        place = [index for index, p in zip(self._coordinate, placements, strict=True) if p.is_shard()]
        return seeds.seeded(seeds.derive(seeds.draw(), place) if active else None, torch.device(self.mesh.device_type))

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (p and training):
            return input
        x = without_partials(placements_of(input, self.mesh))
        with self._seeded(x, True):
            return from_local_shard(
                functional.dropout(local_shard(input, self.mesh, x), p).contiguous(), self.mesh, x, input.shape
            )

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        mesh, x = self.mesh, self._leading(query, query.ndim - 2)
        if any(
            t.ndim != query.ndim or t.shape[d] % _shard_count(x, mesh, d)
            for t in (query, key, value)
            for d in range(query.ndim - 2)
        ):
            return NotImplemented
        if attn_mask is not None:
            attn_mask = reduce_partials(attn_mask, mesh)[(None,) * (query.ndim - attn_mask.ndim)]
            split = [isinstance(p, Shard) and attn_mask.shape[p.dim] > 1 for p in x]
            m = tuple(p if does else R for p, does in zip(x, split, strict=True))
            attn_mask = local_shard(
                attn_mask,
                mesh,
                m,
                tuple(P if p.is_shard() and not does else p for p, does in zip(x, split, strict=True)),
            )
        q, k, v = (local_shard(t, mesh, x) for t in (query, key, value))
        with self._seeded(x, dropout_p):
            out = functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, *rest, **options)
        return from_local_shard(out.contiguous(), mesh, x, (*query.shape[:-1], value.shape[-1]))


class _ReducesGradient(torch.autograd.Function):
    """All-reduces the partial gradient that an operand gets when it is broadcast against a sharded one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.about = mesh, placements_of(x, mesh)
        return x.detach() if isinstance(x, DTensor) else DTensor.from_local(x.detach(), mesh, placements_of(x, mesh))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return move(grad, *ctx.about), None
