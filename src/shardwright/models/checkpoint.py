"""A checkpoint that has been matched to a model, on all ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from shardwright.errors import some
from shardwright.families import internals
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory.lazy import LazyTensor
from shardwright.weights import files, keys, offload, packed, pieces
from shardwright.weights.files import Readable
from shardwright.weights.growth import Growth
from shardwright.weights.pieces import Piece


@dataclass
class Checkpoint:
    tensors: Mapping[str, Readable]  # by the model's names; on rank 0 alone if `broadcast`
    verdict: keys.Verdict
    broadcast: bool

    @classmethod
    def open(
        cls, call: str, model: nn.Module, find: Callable[[], list[Path]], broadcast: bool, growth: Growth | None = None
    ) -> "Checkpoint":
        """Reads headers only. All ranks call it, and get the same verdict."""
        share = control.from_first if broadcast else control.once_a_host
        paths = share(call, find)
        # A legacy .bin can only be read whole, which one rank should do and not each.
        broadcast = broadcast or control.from_first(call, lambda: any(map(files.needs_reading_whole, paths)))
        reads = job.rank() == 0 or not broadcast
        found = control.together(
            call, lambda: keys.match(model, packed.unpack(files.open_tensors(paths))) if reads else keys.Match()
        )
        if growth:
            growth.apply(model, found.tensors)
        verdict = control.from_first(call, lambda: keys.judge(model, found))
        keys.share_tied(model, found)
        if reads:
            internals.set_conversions(model, found.conversions)
        return cls(found.tensors, verdict, broadcast)

    def untie(self, model: nn.Module) -> None:
        keys.untie(model, self.verdict.untie)
        if self.verdict.untie:
            log.warning(
                f"{some(self.verdict.untie)} is tied in the config but has values of its own, so it stays untied"
            )

    def fill(self, call: str, targets: list[Piece]) -> None:
        targets = [piece for piece in targets if piece.name in self.verdict.dtypes]
        (pieces.fill_from_first if self.broadcast else pieces.fill)(call, targets, self.tensors)

    def offloaded(self, call: str, likes: Mapping[str, Tensor], places: Mapping[str, str]) -> dict[str, Tensor]:
        """Whole tensors like these, filled, each in its place. A host's ranks divide the filling of what they share."""
        device, neighbours = job.join().device, control.host_ranks(call)
        by_place = {
            place: {name: like for name, like in likes.items() if places[name] == place} for place in offload.PLACES
        }
        made = {name: torch.empty_like(like, device=device) for name, like in by_place["device"].items()}
        targets = [Piece.whole(name, tensor) for name, tensor in made.items()]
        mine = slice(neighbours.index(job.rank()), None, len(neighbours))
        if by_place["cpu"]:
            made |= offload.shared_tensors(call, by_place["cpu"])
            targets += [Piece.whole(name, made[name]) for name in list(by_place["cpu"])[mine]]
        if by_place["disk"]:
            overlay = offload.Overlay(call, by_place["disk"])
            # What this host has no file for is written to the overlay from the start.
            sources = {name: None if self.broadcast else self.tensors[name] for name in by_place["disk"]}
            stored = [offload.Stored(like, name, sources[name], overlay) for name, like in by_place["disk"].items()]
            made |= {one.name: LazyTensor(one) for one in stored}
            targets += control.together(
                call, lambda: [Piece.whole(one.name, one.writable()) for one in stored[mine] if self.broadcast]
            )
        self.fill(call, targets)
        return made
