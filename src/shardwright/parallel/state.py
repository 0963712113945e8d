"""The plan that a laid-out model carries: its mesh, its pipeline stage and its parameters' placements."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import FrozenInstanceError, dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import nn

from shardwright.errors import ShardwrightError, some
from shardwright.families.context import ForwardContext, Mode, Past, Row, current
from shardwright.families.experts import Experts
from shardwright.families.mixers import gathered
from shardwright.families.mixers.gathered import Documents
from shardwright.families.mixers.patches import running
from shardwright.families.probe.verdicts import probe_packing
from shardwright.families.regions import Region
from shardwright.families.router import Routers
from shardwright.families.spec import ModelSpec
from shardwright.parallel.fsdp.unit import Prefetcher, Units
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.options import Options
from shardwright.parallel.param import Param, Placement
from shardwright.parallel.sequence import rotary
from shardwright.parallel.towers import Towers

ATTRIBUTE = "_shardwright"


class Stage(NamedTuple):
    """This rank's pipeline stage. Without pipeline parallelism it has all the blocks."""

    blocks: dict[str, nn.Module]
    stages_of: Callable[[str], list[int]] = lambda name: [0]  # the stages that hold a tensor
    width: int = 0  # of the hidden states that pass between stages


@dataclass
class Activity:
    """What the user has done with the model since it was laid out, for the guards that depend on it."""

    checkpoints_blocks: bool  # `gradient_checkpointing_enable` may turn it on later
    recent_calls: deque[str] = field(default_factory=lambda: deque(maxlen=2))  # that all ranks make together
    optimizer_steps: int = 0


class ParallelState:
    """A model's layout on this rank. `parallelize` makes it, and has the strategies fill in its four containers.

    It is frozen: no attribute can be set again. What belongs to one forward is in the `ForwardContext`.
    """

    def __init__(self, spec: ModelSpec, options: Options, mesh: Mesh, stage: Stage, regions: Sequence[Region]) -> None:
        self.spec, self.options, self.mesh = spec, options, mesh
        self.blocks, self.stages_of, self.stage_width = stage
        self.regions = regions  # that the tensor axis splits
        self.packing = probe_packing(spec, options.layout.splits_sequence)
        self.head = spec.head_kind(spec, mesh.tensor)
        self.routers, self.experts = Routers.of(spec), Experts.all_of(spec)
        self.active_parameters, self.embedded = spec.active_parameters, len(spec.embedding.weight)
        self.unscaled_length = rotary.unscaled_length(spec.model)
        self.activity = Activity(options.grad_checkpoint)
        self.towers = Towers(spec, options, mesh)
        self.placements: dict[nn.Parameter, Placement] = self.towers.placements()  # where not the default
        self.params: list[Param] = []
        self.units = Units([])
        self.around_forward: list[Callable[[ForwardContext], AbstractContextManager[Any]]] = []

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"cannot assign to {name} of a model's layout")
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise ShardwrightError(
            "a laid-out model cannot be copied or pickled; for a second one call sw.load again, or copy it before "
            "sw.parallelize; to store it, call sw.save"
        )

    @property
    def is_split(self) -> bool:
        """Whether a rank needs others in order to run the model."""
        return self.mesh.replica.size < self.mesh.world.size

    @property
    def context(self) -> ForwardContext | None:
        """The context of this model's running forward. None outside one, and in a checkpoint's recomputation."""
        found = current()
        return found if found.spec is self.spec and found.prefetcher else None

    @contextmanager
    def forward(
        self,
        mode: Mode,
        row: Row | None = None,
        lengths: np.ndarray | None = None,
        documents: Documents | None = None,
        past: Past | None = None,
    ) -> Iterator[ForwardContext]:
        """Opens one forward of the model. A head with weights of its own also needs `fsdp.unsharded`."""
        context = ForwardContext(mode, self.spec, row, lengths, past, prefetcher=Prefetcher(self.units))
        with running(context), ExitStack() as stack:
            for enter in self.around_forward:
                stack.enter_context(enter(context))
            if documents and self.packing.gathering:
                context.records = gathered.record(self.spec, self.packing.gathering, *documents)
            yield context

    def verify_language_model(self, call: str) -> None:
        """Refuses a classifier, for a call that needs a distribution over tokens."""
        if self.head.pools:
            raise ShardwrightError(
                f"{call} needs a language model, and this is a {type(self.spec.model).__name__}; for its scores use "
                "sw.logits, or sw.forward_backward with loss_fn"
            )

    def strangers(self) -> list[str]:
        """Returns the names of parameters and blocks that the layout does not know.

        A module that took over a known parameter becomes its owner.
        """
        model, known = self.spec.model, {param.parameter: param for param in self.params}
        found = [name for name, block in self.spec.blocks.items() if model.get_submodule(name) is not block]
        for path, module in model.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                param = known.get(parameter)
                if param is not None and (module, name) in param.owners:
                    continue
                if param is None or param.placement.splits or len(param.owners) > 1:
                    found.append(f"{path}.{name}")
                else:
                    param.owners = [(module, name)]
        return found

    def verify_unchanged(self) -> None:
        """Refuses a model whose parameters were added, replaced or unfrozen in a way that the layout cannot train."""
        if new := self.strangers():
            raise ShardwrightError(
                f"parameters were added or replaced after the layout was applied ({some(new, 3)}), and their gradients "
                "would be wrong; change the model first, then call sw.parallelize"
            )
        trained = [param for param in self.params if param.parameter.requires_grad]
        if self.options.offload and trained:
            raise ShardwrightError("offloaded weights cannot be trained; load the model without offload")
        if thawed := [param.name for param in trained if param.codec.stored.itemsize < 4]:
            raise ShardwrightError(
                f"{some(thawed, 3)} were frozen when laid out, and are stored in low precision; "
                "unfreeze them before that"
            )


def state_of(model: Any) -> ParallelState:
    """Returns the layout of a model, or refuses one that has none."""
    state = getattr(model, ATTRIBUTE, None)
    if state is None:
        raise ShardwrightError("this model has no layout; get it from sw.load, or pass it to sw.parallelize first")
    return state
