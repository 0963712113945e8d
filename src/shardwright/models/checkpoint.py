"""A model's weights before they are read, whether they come from files, from a model in memory or from a seed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from shardwright.errors import some
from shardwright.families import internals
from shardwright.runtime import seeds
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory.lazy import LazyTensor
from shardwright.weights import files, initial, keys, offload, pieces
from shardwright.weights.files import Readable
from shardwright.weights.growth import Growth
from shardwright.weights.pieces import Piece
from shardwright.weights.quantized import matching
from shardwright.weights.quantized.readables import is_quantized
from shardwright.weights.quantized.scheme import Scheme


@dataclass
class Checkpoint:
    """A `Readable` for each of a model's tensors. Whatever loads weights does it by `fill` or `offloaded`."""

    tensors: dict[str, Readable]  # by the model's names; on rank 0 alone if `broadcast`
    verdict: keys.Verdict
    broadcast: bool
    unused: dict[str, Readable] = field(default_factory=dict)  # by the checkpoint's keys, likewise
    activations: dict[str, Readable] = field(default_factory=dict)  # the scales of quantized activations, likewise
    stored: dict[str, Readable] = field(default_factory=dict)  # all that its files hold, as they hold it; likewise

    @classmethod
    def of_files(
        cls,
        call: str,
        model: nn.Module,
        find: Callable[[], list[Path]],
        broadcast: bool,
        growth: Growth | None = None,
        scheme: Scheme | None = None,
    ) -> "Checkpoint":
        """Matches the keys of weight files to a model, reading only headers. All ranks call it, and get one verdict."""
        share = control.from_first if broadcast else control.once_a_host
        paths = share(call, find)
        # A legacy .bin can only be read whole, which one rank should do and not each.
        broadcast = broadcast or control.from_first(call, lambda: any(map(files.needs_reading_whole, paths)))
        reads = job.rank() == 0 or not broadcast

        stored: dict[str, Readable] = {}

        def match() -> keys.Match:
            stored.update(files.open_tensors(paths))
            return matching.match(model, stored, scheme or Scheme.in_folder(paths[0].parent))

        found = control.together(call, match if reads else keys.Match)
        quantized, plain = [name for name, x in found.tensors.items() if is_quantized(x)], _plain_type(found)
        if growth:
            growth.apply(model, found.tensors)

        def judge() -> keys.Verdict:
            verdict = keys.judge(model, found)
            verdict.dtypes |= {name: plain for name in quantized if name in verdict.dtypes}
            return replace(verdict, is_quantized=bool(quantized))

        verdict = control.from_first(call, judge)
        keys.share_tied(model, found)
        if reads:
            internals.set_conversions(model, found.conversions)
        # What we save has no quantization_config, so these too must be plain.
        unused = {key: files.Cast(x, plain) if is_quantized(x) else x for key, x in found.unused.items()}
        return cls(found.tensors, verdict, broadcast, unused, found.activations, stored)

    @classmethod
    def of_model(cls, model: nn.Module, broadcast: bool) -> "Checkpoint":
        """Offers the tensors that a model in memory has now, without copying them."""
        tensors: dict[str, Readable] = {name: files.InMemory(x) for name, x in model.state_dict().items()}
        return cls(tensors, keys.Verdict({name: x.dtype for name, x in tensors.items()}), broadcast)

    @classmethod
    def of_seed(cls, call: str, model: nn.Module, whole: nn.Module, stored: torch.dtype) -> "Checkpoint":
        """Draws random weights from rank 0's seed. `whole` is the model with its towers, in float32 and on meta."""
        seed, own = control.gather(call, seeds.draw())[0], model.state_dict().keys()
        tensors: dict[str, Readable] = {n: initial.Random(whole, n, x, seed) for n, x in whole.state_dict().items()}
        dtypes = {name: stored if x.dtype.is_floating_point else x.dtype for name, x in tensors.items()}
        unused: dict[str, Readable] = {n: files.Cast(x, dtypes[n]) for n, x in tensors.items() if n not in own}
        return cls(tensors, keys.Verdict(dtypes), False, unused)

    def initialize(self, call: str, model: nn.Module, names: list[str]) -> None:
        """Adds tensors that the files lack, by the model's own initialization and rank 0's seed. All ranks call it."""
        if names:
            with seeds.seeded(control.gather(call, seeds.draw())[0], torch.device("cpu")):
                fresh = control.together(call, lambda: initial.compute(model, names, torch.device("cpu")))
            self.tensors |= {name: files.InMemory(x) for name, x in fresh.items()}
            self.verdict.dtypes |= {name: x.dtype for name, x in fresh.items()}

    def untie(self, model: nn.Module) -> None:
        """Gives each tied parameter that is stored with values of its own a tensor of its own."""
        keys.untie(model, self.verdict.untie)
        if self.verdict.untie:
            log.warning(
                f"{some(self.verdict.untie)} is tied in the config but has values of its own, so it stays untied"
            )

    def fill(self, call: str, targets: list[Piece]) -> None:
        """Reads those of these pieces that it has values for. All ranks call it."""
        targets = [piece for piece in targets if piece.name in self.verdict.dtypes]
        (pieces.fill_from_first if self.broadcast else pieces.fill)(call, targets, self.tensors)

    def offloaded(self, call: str, likes: Mapping[str, Tensor], places: Mapping[str, str]) -> dict[str, Tensor]:
        """Loads whole tensors like these, each to its place. A host's ranks divide the reading of what they share."""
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


def _plain_type(found: keys.Match) -> torch.dtype:
    """That of the largest tensor that is not quantized, which is what the others were before."""
    plain = [x for x in found.tensors.values() if x.dtype.is_floating_point and not is_quantized(x)]
    return max(plain, key=lambda x: x.shape.numel()).dtype if plain else torch.bfloat16
