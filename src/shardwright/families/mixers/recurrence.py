"""A recurrence (gated delta rule, KDA, Mamba 1 or 2) over packed documents that are spread over ranks.

Heads are independent. So, as in Ulysses, an all-to-all gives each rank all the tokens of some heads, in order. The
family's own function runs on those, and another all-to-all brings the result back. Mamba 1's heads are its channels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.errors import ShardwrightError
from shardwright.families import faster
from shardwright.families.attention_heads import Heads
from shardwright.families.context import current
from shardwright.families.hooks import by_key
from shardwright.runtime.comm.collectives import ALONE
from shardwright.runtime.partition import pick
from shardwright.runtime.tokens import TokenPlacement

Arguments = dict[int | str, Any]  # by position or by name
# The PyTorch versions' backward grows as the square of the length, so they get a long document in segments.
SEGMENT_TOKENS = {"cpu": 512}
ACCELERATOR_SEGMENT_TOKENS = 4096
TRIED_TOKENS = 40


@dataclass(frozen=True)
class Signature:
    """What a function's arguments are. Those with tokens are (1, T, H, ...), or else (1, H, T)."""

    values: int  # the argument that has the output's shape
    by_head: tuple[int | str, ...]
    by_group: tuple[int | str, ...]  # several heads read each of these arguments' heads
    constants: tuple[int | str, ...]  # (H, ...)
    final_state: str  # the flag that asks for it
    initial_state: str | None = None
    boundaries: str | None = None  # by which a fast kernel is told of documents
    tokens_last: bool = False  # and all heads read the whole of a `by_group` argument
    always_pair: bool = False  # it returns (output, state) even unasked


DELTA_RULE = Signature(
    2, (2, 3, 4, "g", "beta"), (0, 1), (), "output_final_state", "initial_state", "cu_seqlens", always_pair=True
)
MAMBA_2 = Signature(0, (0, 1, "z"), (3, 4), (2, "D", "dt_bias"), "return_final_states", "initial_states", "seq_idx")
MAMBA_1 = Signature(0, (0, 1, "z"), (3, 4), (2, "D", "delta_bias"), "return_last_state", tokens_last=True)
_separates_documents: dict[object, bool] = {}


def scan(signature: Signature, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs the family's recurrence `own` on each packed document, with its heads divided among the ranks."""
    given = by_key(args, kwargs)
    values = given[signature.values]
    if len(values) != 1 or given.get(signature.initial_state or "") is not None:
        raise ShardwrightError("it runs a recurrence over something besides the row of tokens")
    keys = [key for key in (*signature.by_head, *signature.by_group) if given.get(key) is not None]
    inputs = [_token_first(signature, key, given[key]) for key in keys]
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
    out = _as_given(signature, signature.values, out, values.ndim)
    return (out, None) if signature.always_pair or kwargs.get(signature.final_state) else out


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
        if len(tokens.lengths) == 1:
            return {}
        if self.signature.boundaries == "seq_idx":
            return {"seq_idx": tokens.documents[None]}
        # Given the host's copy too, fla need not wait for the device's.
        return {"cu_seqlens": tokens.cu_seqlens, "cu_seqlens_cpu": torch.from_numpy(tokens.starts)}

    def over(self, inputs: Arguments, tokens: TokenPlacement) -> Tensor:
        if self._is_fast_kernel(inputs):
            return self._call(inputs, **self._boundaries(tokens))[0]
        own = faster.delta_rule(self.own, self.fixed | inputs) if self.signature is DELTA_RULE else self.own
        return replace(self, own=own)._by_document(inputs, tokens)

    def _by_document(self, inputs: Arguments, tokens: TokenPlacement) -> Tensor:
        signature, lengths, device = self.signature, tokens.lengths, tokens.device
        if device.type == "meta":
            return self._dry_run(inputs, sum(lengths))
        most = SEGMENT_TOKENS.get(device.type, ACCELERATOR_SEGMENT_TOKENS) if signature.initial_state else max(lengths)
        segments = [
            (start, min(most, length - start), length) for length in lengths for start in range(0, length, most)
        ]
        outs, state = [], None
        for (start, size, length), piece in zip(segments, self._pieces(inputs, [s[1] for s in segments]), strict=True):
            more = {signature.initial_state or "": state} if start else {}
            out, state = self._call(piece, **more, **{signature.final_state: start + size < length})
            outs.append(out)
        return torch.cat(outs, self._dim) if len(outs) > 1 else outs[0]

    def _dry_run(self, inputs: Arguments, length: int) -> Tensor:
        """As a batch of short rows, which needs the same memory and far fewer steps."""
        dim, size = self._dim, 8 if self.signature.tokens_last else min(length, SEGMENT_TOKENS["cpu"])

        def rows(x: Tensor) -> Tensor:
            x = pad(x, [0, 0] * (x.ndim - 1 - dim) + [0, -length % size]) if length % size else x
            return x.squeeze(0).unflatten(dim - 1, (-1, size)).movedim(dim - 1, 0)

        out = self._call({key: rows(x) for key, x in inputs.items()})[0]
        return out.movedim(0, dim - 1).flatten(dim - 1, dim)[None].narrow(dim, 0, length)

    @torch.no_grad()
    def _is_fast_kernel(self, inputs: Arguments) -> bool:
        """Whether it keeps documents apart itself. PyTorch versions refuse to, or in older releases just do not."""
        values = inputs[self.signature.values]
        if self.signature.boundaries is None or values.is_meta:
            return False
        if (key := (self.own, values.device.type, values.dtype)) not in _separates_documents:
            # Even tokens that decay slowly, with far louder values in the first document.
            trial = {key: x.new_full((1, TRIED_TOKENS, *x.shape[2:]), 0.1) for key, x in inputs.items()}
            trial |= {key: -trial[key] for key in (3, "g") if key in trial and self.signature is DELTA_RULE}
            lengths = [TRIED_TOKENS // 2 - 1, TRIED_TOKENS // 2 + 1]
            trial[self.signature.values][:, : lengths[0]] = 1000.0
            alone = self._call(self._pieces(trial, lengths)[1])[0].float()
            two = TokenPlacement(ALONE, np.arange(TRIED_TOKENS)[None], lengths, values.device)
            try:
                packed_too = self._call(trial, **self._boundaries(two))[0][:, lengths[0] :]
                _separates_documents[key] = bool((packed_too - alone).norm() < 0.02 * alone.norm())
            except ValueError:
                _separates_documents[key] = False
        return _separates_documents[key]
