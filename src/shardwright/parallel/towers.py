"""A laid-out model's towers. Any rank that has them can encode any image, alone.

Towers that were set aside are read at the first image, into a second model that has nothing else, on every rank.
Those that the model holds are sharded over the first pipeline stage, as one FSDP unit that is gathered once a step.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.families import peft, towers
from shardwright.families.hooks import swapped
from shardwright.families.spec import ModelSpec
from shardwright.families.vision import interface
from shardwright.families.vision.images import Inputs
from shardwright.families.vision.merging import Merge
from shardwright.parallel.fsdp.unit import Prefetcher, Unit, Units
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.options import Options
from shardwright.parallel.param import Param, Placement
from shardwright.runtime import private
from shardwright.runtime.memory.features import FeatureCache
from shardwright.runtime.patching import replace_attributes

Run = Callable[[str, Inputs], Any]  # the towers' output for one image of a kind


class Towers:
    """The towers of one model on this rank, what its probes have shown of them, and the features that it has kept."""

    def __init__(self, spec: ModelSpec, options: Options, mesh: Mesh) -> None:
        self._spec, self._options, self._mesh = spec, options, mesh
        self.held = frozenset(() if spec.towers else towers.parameters(spec.model))  # the names of parameters
        self.params: list[Param] = []  # of those, on this stage
        self.unit = Unit([], False)
        self.read_aside: Callable[[], Any] | None = None  # a collective call
        self.merges: dict[str, Merge] = {}  # by kind
        self._aside: Any = None
        self._cache = FeatureCache()
        self._version: object = None

    def placements(self) -> dict[nn.Parameter, Placement]:
        """Returns those of the held parameters. The ranks of the tensor axis encode different images."""
        return dict.fromkeys(map(self._spec.model.get_parameter, self.held), Placement(partial=("tensor",)))

    @property
    def are_here(self) -> bool:
        """Whether this rank can encode."""
        return bool(self._spec.towers) or self._mesh.pipeline.index == 0

    @property
    def are_trained(self) -> bool:
        """Whether any of their weights on this rank needs a gradient."""
        return any(param.parameter.requires_grad for param in self.params)

    @property
    def cache(self) -> FeatureCache:
        """The features of frozen towers. They are dropped when the weights are written to, or an adapter switched."""
        version: object = None
        if self.params:
            modules = (self._spec.model.get_submodule(name) for name in towers.find(self._spec.model))
            version = sum(private.write_count(x.parameter) for x in self.params), [*map(peft.switches, modules)]
        if version != self._version or self.are_trained:
            self._cache.clear()
        self._version = version
        return self._cache

    @contextmanager
    def opened(self) -> Iterator[tuple[Run, list[Tensor]]]:
        """Gives a function that runs the towers, and a list for all that it has made, as one tensor. All ranks enter.

        That tensor is then replaced by one whose backward is a collective, even on a rank that has encoded nothing.
        """
        device, prefetcher, outputs = self._mesh.device, Prefetcher(Units([self.unit])), list[Tensor]()
        call, weights = prefetcher.unshard(0)
        if self.read_aside is not None:
            model = self._aside = self._aside or self.read_aside()
            weights = {slot: getattr(*slot).to(device) for slot in _slots(model)}  # from the host, under offload
        else:
            model, own = self._spec.model, {owner for param in self.params for owner in param.owners}
            weights |= {slot: None for slot in _slots(model) if slot not in own}  # type: ignore[misc]
        modules = [module for name in towers.find(self._spec.model) for module in model.get_submodule(name).modules()]
        if self.are_trained and any(isinstance(x, nn.BatchNorm2d | nn.BatchNorm1d) and x.training for x in modules):
            raise ShardwrightError("the towers have batch norms, whose result depends on the layout; freeze them")

        def run(kind: str, inputs: Inputs) -> Any:
            with swapped(weights), ExitStack() as undo:
                for module in (module for module in modules if module.training and not self.are_trained):
                    undo.enter_context(replace_attributes(module, training=False))
                return interface.features(model, kind, inputs, self._options.dtype, device)

        yield run, outputs
        if linked := [x for x in weights.values() if x is not None and x.grad_fn is not None]:
            outputs[:] = [_Joined.apply(x, *linked) for x in outputs]
        prefetcher.reshard(call, outputs)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Gives the model's own code its held towers for a while."""
        with swapped(Prefetcher(Units([self.unit])).unshard(0)[1]):
            yield


def _slots(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False)]


class _Joined(torch.autograd.Function):
    """Makes a tensor's backward reach some weights, to which it adds no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.count
