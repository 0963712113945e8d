"""What a laid-out model carries: its mesh, its parameters' placements, and the forward that is running."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

import numpy as np
from torch import nn

from shardwright.errors import ShardwrightError, some
from shardwright.families.experts import Experts
from shardwright.families.head import Trunk
from shardwright.families.probe.verdicts import probe_packing
from shardwright.families.regions import Region, features
from shardwright.families.router import Routers
from shardwright.families.spec import ModelSpec
from shardwright.parallel.context import Documents, ForwardContext
from shardwright.parallel.fsdp.unit import Prefetcher, Units
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.options import Options
from shardwright.parallel.param import Param, Placement
from shardwright.parallel.sequence.attention import PackedAttention
from shardwright.runtime.partition import chunk

ATTRIBUTE = "_shardwright"


class ParallelState:
    """It starts as one stage with whole weights. `parallelize` hands it to each strategy, which fills in its part."""

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        self.spec, self.options, self.packing = spec, options, probe_packing(spec, options.layout.splits_sequence)
        self.mesh = mesh = Mesh(options.layout, options.zero)
        self.active_parameters, self.embedded = spec.active_parameters, len(spec.embedding.weight)
        self.vocabulary = features(spec.head)[1]
        self.own_vocabulary = chunk(self.vocabulary, mesh.tensor.size, mesh.tensor.index)
        self.trunk, self.routers = Trunk(spec, self.vocabulary), Routers.of(spec)
        self.experts = Experts.all_of(spec)
        self.blocks = dict(spec.blocks)  # of this pipeline stage
        self.stages_of: Callable[[str], list[int]] = lambda name: [0]  # the stages that hold a tensor
        self.stage_width = 0  # of the hidden states that pass between stages
        self.regions: tuple[Region, ...] = ()  # that the tensor axis splits
        self.shares_prefixes = False  # whether documents that begin alike can share those tokens
        self.unscaled_length: int | None = None  # beyond which a document's length changes its rotary frequencies
        self.placements: dict[nn.Parameter, Placement] = {}  # of those that some axis treats specially
        self.params: list[Param] = []
        self.units = Units([])
        self.around_forward: list[Callable[[ForwardContext], AbstractContextManager[Any]]] = []
        self.context: ForwardContext | None = None
        self.recent_calls: deque[str] = deque(maxlen=2)  # that all ranks make together
        self.optimizer_steps = 0
        self.is_generating = False  # ranks have agreed on their inputs already
        self.samples_apart = False  # data ranks sample their own tokens, also where their prompts are the same

    def __reduce__(self) -> NoReturn:
        raise ShardwrightError(
            "a laid-out model cannot be copied or pickled; for a second one call sw.load again, or copy it before "
            "sw.parallelize; to store it, call sw.save"
        )

    @property
    def is_split(self) -> bool:
        """Whether a rank needs others in order to run the model."""
        return self.mesh.replica.size < self.mesh.world.size

    @contextmanager
    def forward(
        self,
        attention: PackedAttention | None = None,
        lengths: np.ndarray | None = None,
        documents: Documents | None = None,
    ) -> Iterator[ForwardContext]:
        """Inside, the model can be run. A head with weights of its own also needs `fsdp.unsharded`."""
        self.context = context = ForwardContext(attention, lengths, Prefetcher(self.units), documents)
        try:
            with ExitStack() as stack:
                for enter in self.around_forward:
                    stack.enter_context(enter(context))
                yield context
        finally:
            self.context = None

    def strangers(self) -> list[str]:
        """Parameters and blocks that the layout does not know. A module that took over a known parameter is adopted."""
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
    state = getattr(model, ATTRIBUTE, None)
    if state is None:
        raise ShardwrightError("this model has no layout; get it from sw.load, or pass it to sw.parallelize first")
    return state
