"""A recurrence (gated delta rule, KDA, Mamba 1 or 2) over packed documents that are spread over ranks.

Heads are independent. So, as in Ulysses, an all-to-all gives each rank all the tokens of some heads, in order. The
family's own function runs on those, and another all-to-all brings the result back. Mamba 1's heads are its channels.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.families.attention_heads import Heads
from shardwright.families.context import Past, current
from shardwright.families.faster import functions
from shardwright.families.hooks import by_key
from shardwright.kernels import fused, installed, recurrent
from shardwright.kernels.attention.tiled import wide
from shardwright.runtime import devices
from shardwright.runtime.comm.collectives import ALONE
from shardwright.runtime.partition import pick
from shardwright.runtime.tokens import TokenPlacement

Arguments = dict[int | str, Any]  # by position or by name
# The PyTorch versions' backward grows as the square of the length, so they get a long document in segments.
SEGMENT_TOKENS = {"cpu": 512}
ACCELERATOR_SEGMENT_TOKENS = 4096
# A kernel's trial compares two short documents, of which the first is far louder. An installed kernel gets a long one
# after them, since fla tunes itself on its first call, whatever the length, and keeps the result on disk.
TRIED_LENGTHS, TUNING_LENGTH = [19, 77], 4000
TRIAL_BOUND = 5e-2


@dataclass(frozen=True)
class Signature:
    """What a function's arguments are. Those with tokens are (1, T, H, ...), or else (1, H, T)."""

    step: Callable[..., Tensor]  # one token of it, from `kernels.recurrent`
    state_shape: Callable[[Arguments], tuple[int, ...]]  # of one sequence
    values: int  # the argument that has the output's shape
    by_head: tuple[int | str, ...]
    by_group: tuple[int | str, ...]  # several heads read each of these arguments' heads
    constants: tuple[int | str, ...]  # (H, ...)
    final_state: str  # the flag that asks for it
    initial_state: str | None = None
    boundaries: str | None = None  # by which a fast kernel is told of documents
    package: str = ""  # that has the fast kernel
    tokens_last: bool = False  # and all heads read the whole of a `by_group` argument
    always_pair: bool = False  # it returns (output, state) even unasked


DELTA_RULE = Signature(
    recurrent.delta_rule,
    lambda given: (given[2].shape[2], given[1].shape[3], given[2].shape[3]),
    2,
    (2, 3, 4, "g", "beta"),
    (0, 1),
    (),
    "output_final_state",
    "initial_state",
    "cu_seqlens",
    "fla",
    always_pair=True,
)
MAMBA_2 = Signature(
    recurrent.mamba_2,
    lambda given: (*given[0].shape[2:], given[3].shape[3]),
    0,
    (0, 1, "z"),
    (3, 4),
    (2, "D", "dt_bias"),
    "return_final_states",
    "initial_states",
    "seq_idx",
    "mamba_ssm",
)
MAMBA_1 = Signature(
    recurrent.mamba_1,
    lambda given: given[2].shape,
    0,
    (0, 1, "z"),
    (3, 4),
    (2, "D", "delta_bias"),
    "return_last_state",
    tokens_last=True,
)
_is_fast: dict[object, bool] = {}


def scan(signature: Signature, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs the family's recurrence `own` on each packed document, with its heads divided among the ranks."""
    given = by_key(args, kwargs)
    values = given[signature.values]
    if len(values) != 1 or given.get(signature.initial_state or "") is not None:
        raise ShardwrightError("it runs a recurrence over something besides the row of tokens")
    keys = [key for key in (*signature.by_head, *signature.by_group) if given.get(key) is not None]
    if (past := current().past) is None:
        out = _by_heads(signature, own, given, keys)
    else:
        out = _Recurrence(signature, own, given).go_on({key: given[key] for key in keys}, past)
    return (out, None) if signature.always_pair or kwargs.get(signature.final_state) else out


def _by_heads(signature: Signature, own: Callable[..., Any], given: Arguments, keys: list[int | str]) -> Tensor:
    values, inputs = given[signature.values], [_token_first(signature, key, given[key]) for key in keys]
    tokens, count = current().tokens(inputs[0]), inputs[0].shape[1]
    group = tokens.group
    shares = [[Heads.of_rank(count, x.shape[1], group.size, rank) for x in inputs] for rank in range(group.size)]
    mine = shares[group.index]
    inputs = list(tokens.to_heads(inputs, [[heads.kv for heads in theirs] for theirs in shares]))
    constants = {k: pick(given[k], 0, mine[0].queries) for k in signature.constants if given.get(k) is not None}
    if mine[0].queries:
        moved = {
            key: _as_given(signature, key, heads.even_out(x) if heads.group > 1 else x, given[key].ndim)
            for key, x, heads in zip(keys, inputs, mine, strict=True)
        }
        out = _Recurrence(signature, own, given | constants).over(moved, tokens)
        out = _token_first(signature, signature.values, out if group.size == 1 else out.to(values.dtype))
    else:  # with fewer heads than ranks some have none. This keeps them in the backward's exchange
        out = inputs[0] + sum(x.sum() for x in constants.values())
    out = tokens.from_heads(out, [theirs[0].queries for theirs in shares])
    return _as_given(signature, signature.values, out, values.ndim)


def _token_first(signature: Signature, key: int | str, x: Tensor) -> Tensor:
    """(T, H, F)."""
    x = x.squeeze(0)
    if signature.tokens_last:
        return x.T.unsqueeze(1 if key in signature.by_group else 2)
    return x if x.ndim == 3 else x.unsqueeze(2)


def _as_given(signature: Signature, key: int | str, x: Tensor, ndim: int) -> Tensor:
    if signature.tokens_last:
        return x.flatten(1).T[None]
    return (x if ndim == 4 else x.squeeze(2))[None]


@dataclass(frozen=True)
class _Recurrence:
    """The family's function, with the arguments that have no tokens."""

    signature: Signature
    own: Callable[..., Any]
    fixed: Arguments

    @property
    def _dim(self) -> int:
        return 2 if self.signature.tokens_last else 1

    def _call(self, inputs: Arguments, **more: Any) -> tuple[Tensor, Any]:
        given = self.fixed | inputs | more  # type: ignore[operator]
        args = [value for key, value in given.items() if isinstance(key, int)]
        out = self.own(*args, **{key: value for key, value in given.items() if isinstance(key, str)})
        return (out, None) if isinstance(out, Tensor) else (out[0], out[1])

    def _pieces(self, inputs: Arguments, lengths: list[int]) -> list[Arguments]:
        if len(lengths) == 1:
            return [inputs]
        columns = zip(*(x.split(lengths, self._dim) for x in inputs.values()), strict=True)
        return [dict(zip(inputs, column, strict=True)) for column in columns]

    def _boundaries(self, tokens: TokenPlacement) -> dict[str, Tensor]:
        """Also for one document, or the kernel would be compiled and tuned a second time."""
        if self.signature.boundaries == "seq_idx":
            return {"seq_idx": tokens.documents[None]}
        # Given the host's copy too, fla need not wait for the device's.
        return {"cu_seqlens": tokens.cu_seqlens, "cu_seqlens_cpu": tokens.cu_seqlens_on_host}

    def over(self, inputs: Arguments, tokens: TokenPlacement) -> Tensor:
        signature, is_fast = self.signature, self._is_fast_kernel(inputs)
        if tokens.parents and (not signature.initial_state or (is_fast and signature.boundaries == "seq_idx")):
            # Mamba's kernels take no state for each document, so the scan alone reads a shared prefix again.
            whole, copies, firsts = tokens.unshared
            out = self.over({key: x.index_select(self._dim, copies) for key, x in inputs.items()}, whole)
            return out.index_select(self._dim, firsts)
        if not is_fast:
            return self._plainly(inputs, tokens)
        return self._by_level(inputs, tokens) if tokens.parents else self._call(inputs, **self._boundaries(tokens))[0]

    def _by_level(self, inputs: Arguments, tokens: TokenPlacement) -> Tensor:
        """One call for each depth of a tree of prefixes, in which each segment starts from its parent's last state."""
        pieces, signature = self._pieces(inputs, tokens.lengths), self.signature
        outs: dict[int, Tensor] = {}
        states: dict[int, Tensor] = {}
        for level, alone in tokens.levels:
            joined = {key: torch.cat([pieces[index][key] for index in level], self._dim) for key in inputs}
            more: dict[str, Any] = {signature.final_state: any(index in tokens.parents for index in level)}
            if states:
                more[signature.initial_state or ""] = torch.stack([states[tokens.parents[index]] for index in level])
            out, last = self._call(joined, **more, **self._boundaries(alone))
            outs |= zip(level, out.split(alone.lengths, self._dim), strict=True)
            states = {} if last is None else dict(zip(level, last.unbind(), strict=True))
        return torch.cat([outs[index] for index in range(len(pieces))], self._dim)

    def go_on(self, inputs: Arguments, past: Past) -> Tensor:
        """Runs the sampler's row, in which each sequence goes on from its state."""
        signature, values, dim = self.signature, inputs[self.signature.values], self._dim
        states, outs = past.states(signature.state_shape(self.fixed), wide(values.dtype)), []

        def part(rows: slice) -> Arguments:
            return {key: x.narrow(dim, rows.start, rows.stop - rows.start) for key, x in inputs.items()}

        with nullcontext(self) if not past.chunks or self._is_fast_kernel(inputs) else self._plain(inputs) as way:
            for rows, source, slot in past.chunks:
                before = {signature.initial_state: states[source][None]} if source and signature.initial_state else {}
                out, state = way._call(part(rows), **before, **{signature.final_state: True})
                if source and not before:
                    out = out + self._step(recurrent.mamba_1_carried, left := states[source][None].clone(), part(rows))
                    state = state + left
                outs.append(out)
                states[slot] = state[0]
        if len(past.slots):
            outs.append(self._step(signature.step, state := states.index_select(0, past.sources), part(past.decoding)))
            states.index_copy_(0, past.slots, state)
        return torch.cat([out.to(values.dtype) for out in outs], dim)

    def _step(self, step: Callable[..., Tensor], state: Tensor, inputs: Arguments) -> Tensor:
        given = self.fixed | {key: x[0].movedim(self._dim - 1, 0) for key, x in inputs.items()}
        args = [value for key, value in given.items() if isinstance(key, int)]
        out = step(state, *args, **{key: x for key, x in given.items() if isinstance(key, str)})
        return out.movedim(0, self._dim - 1)[None]

    @contextmanager
    def _plain(self, inputs: Arguments) -> Iterator["_Recurrence"]:
        """The same in PyTorch. A kernel that has failed its trial is not used for one document either."""
        own = functions.delta_rule(self.own, self.fixed | inputs) if self.signature is DELTA_RULE else self.own
        with internals.without_gpu_kernels() if self.signature.boundaries else nullcontext():
            yield replace(self, own=own)

    def _plainly(self, inputs: Arguments, tokens: TokenPlacement) -> Tensor:
        with self._plain(inputs) as plain:
            return plain._by_document(inputs, tokens)

    def _by_document(self, inputs: Arguments, tokens: TokenPlacement) -> Tensor:
        signature, lengths, device = self.signature, tokens.lengths, tokens.device
        if device.type == "meta":
            return self._dry_run(inputs, sum(lengths))
        most = SEGMENT_TOKENS.get(device.type, ACCELERATOR_SEGMENT_TOKENS) if signature.initial_state else max(lengths)
        parts = [
            (i, start, min(most, length - start))
            for i, length in enumerate(lengths)
            for start in range(0, length, most)
        ]
        outs, states, parents = [], dict[int, Any](), tokens.parents or [-1] * len(lengths)
        for (index, start, size), piece in zip(parts, self._pieces(inputs, [part[2] for part in parts]), strict=True):
            before = index if start else parents[index]
            more = {signature.initial_state or "": states[before]} if before >= 0 else {}
            goes_on = start + size < lengths[index] or index in tokens.parents
            out, state = self._call(piece, **more, **{signature.final_state: goes_on})
            outs.append(out)
            states[index] = state if goes_on else None
        return torch.cat(outs, self._dim) if len(outs) > 1 else outs[0]

    def _dry_run(self, inputs: Arguments, length: int) -> Tensor:
        """As a batch of short rows, which needs the same memory and far fewer steps."""
        dim, size = self._dim, 8 if self.signature.tokens_last else min(length, SEGMENT_TOKENS["cpu"])

        def rows(x: Tensor) -> Tensor:
            x = pad(x, [0, 0] * (x.ndim - 1 - dim) + [0, -length % size]) if length % size else x
            return x.squeeze(0).unflatten(dim - 1, (-1, size)).movedim(dim - 1, 0)

        out = self._call({key: rows(x) for key, x in inputs.items()})[0]
        return out.movedim(0, dim - 1).flatten(dim - 1, dim)[None].narrow(dim, 0, length)

    def _is_fast_kernel(self, inputs: Arguments) -> bool:
        """Whether it is a kernel that keeps documents apart itself, and passes its trial, forward and backward."""
        values, package = inputs[self.signature.values], self.signature.package
        if self.signature.boundaries is None or values.is_meta:
            return False
        if (key := (self.own, values.device.type, values.dtype)) not in _is_fast:
            if devices.is_accelerator(values.device) and installed.has(package):
                lengths = [*TRIED_LENGTHS, TUNING_LENGTH]
                found = fused.passes(f"{package}'s kernel", lambda: self._disagreement(inputs, lengths), TRIAL_BOUND)
            else:
                found = False
                with suppress(ValueError):  # PyTorch versions refuse documents, or in older releases ignore them
                    found = self._disagreement(inputs, TRIED_LENGTHS) < TRIAL_BOUND
            _is_fast[key] = found
        return _is_fast[key]

    def _disagreement(self, like: Arguments, lengths: list[int]) -> float:
        """The largest relative error of the second document's output and of its gradients, against the plain way."""
        signature, generator = self.signature, torch.Generator().manual_seed(0)
        (first, second), device = lengths[:2], like[signature.values].device

        def drawn(key: int | str, x: Tensor) -> Tensor:
            made = torch.empty(1, sum(lengths), *x.shape[2:], dtype=torch.float32, device="cpu")
            if signature is DELTA_RULE and key in (3, "g"):  # the logarithm of a slow decay
                made.uniform_(-0.1, 0, generator=generator)
            elif x.ndim == 3:
                made.uniform_(0.1, 0.6, generator=generator)
            else:
                made.normal_(0, x.shape[-1] ** -0.5, generator=generator)
            made[:, :first] *= 1000 if key == signature.values else 1
            return made.to(device, x.dtype)

        def results(is_packed: bool, lengths: list[int]) -> list[Tensor]:
            tokens = TokenPlacement(ALONE, np.arange(sum(lengths))[None], lengths, device)
            inputs = {key: x[:, : sum(lengths)].requires_grad_() for key, x in trial.items()}
            out = self._call(inputs, **self._boundaries(tokens))[0] if is_packed else self._plainly(inputs, tokens)
            out = out[:, first : first + second]
            grads = torch.autograd.grad(out, list(inputs.values()), upstream.to(out.dtype))
            return [out.detach(), *(grad[:, : first + second] for grad in grads)]

        with fused.trying(device), torch.enable_grad():
            trial = {key: drawn(key, x) for key, x in like.items()}
            upstream = drawn(signature.values, like[signature.values])[:, first : first + second]
            return fused.largest_error(results(True, lengths), results(False, lengths[:2]))
