"""What vLLM's loader and kernels take of a quantized model, as of its release 0.32."""

from collections.abc import Iterator, Mapping
from itertools import chain

from torch import nn

from shardwright.config.recipe import Group
from shardwright.config.rounding import BLOCK, CHANNEL, GROUP, TENSOR, TOKEN
from shardwright.errors import ShardwrightError, some
from shardwright.families.internals import LINEAR, Conv1D
from shardwright.families.spec import ModelSpec
from shardwright.runtime.logs import log

# The layers that vLLM loads into one, in its order. They must have one scheme.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("wk", "weights_proj"),
)
# Linear attentions have more layers joined to q, k and v. Each kind is told by a layer that only it has.
FUSED_WITH_QKV = {
    "forget_gate.f_a_proj": ("b_proj", "forget_gate.f_a_proj"),
    "f_proj": ("b_proj",),
    "a_proj": ("g_proj",),
}
MARLIN_GROUPS = (32, 64, 128)
TILE = 128  # the side of an FP8 block, and of the widest tile of the integer kernels
STEP = 32  # the CPU kernels take rows and columns in multiples of it, and no GPU kernel takes a smaller group
FULL_SIZE = 256  # a model with a smaller hidden size is made for tests, and few of its layers would fit a kernel


def _hidden_size(spec: ModelSpec) -> int:
    return getattr(spec.config, "hidden_size", None) or spec.embedding.weight.shape[1]


def _is_full_size(spec: ModelSpec) -> bool:
    return _hidden_size(spec) >= FULL_SIZE and _hidden_size(spec) % STEP == 0


def _units(layers: Mapping[str, nn.Module]) -> Iterator[list[str]]:
    """The linear layers, in the sets that vLLM makes one layer of."""
    alone = dict.fromkeys(name for name, module in layers.items() if isinstance(module, LINEAR))
    for parts in FUSED:
        for parent in [name.removesuffix(parts[0]) for name in alone if name.endswith(f".{parts[0]}")]:
            more = [extra for sign, extra in FUSED_WITH_QKV.items() if parts is FUSED[0] and parent + sign in layers]
            unit = [parent + part for part in chain(parts, *more) if parent + part in alone]
            for name in unit:
                del alone[name]
            yield unit
    yield from ([name] for name in alone)


def _shape(module: nn.Module) -> tuple[int, int]:
    """(outputs, inputs)"""
    first, second = module.get_parameter("weight").shape
    return (second, first) if isinstance(module, Conv1D) else (first, second)


def unfit(spec: ModelSpec, layers: Mapping[str, nn.Module], groups: Mapping[str, Group]) -> set[str]:
    """Finds the layers whose shapes vLLM's kernels would refuse, and those that it fuses with them."""
    hidden, found = _hidden_size(spec), set[str]()
    for unit in _units(layers):
        rows, columns = [_shape(layers[name])[0] for name in unit], _shape(layers[unit[0]])[1]
        schemes = [groups[name].weights for name in unit if name in groups]
        # Gates and low-rank factors. Measuring them against the hidden size keeps a tiny model's main layers in.
        is_narrow = min(*rows, columns) < TILE and 3 * min(max(rows), columns) < hidden
        is_ragged = min(rows) < TILE and sum(rows) % STEP != 0
        # It would pull the default group size of every other layer below what the kernels take.
        shrinks_groups = columns % STEP != 0 and any(one.strategy == GROUP and not one.size for one in schemes)
        has_blocks = columns % TILE == 0 and any(one.strategy == BLOCK and one.height == TILE for one in schemes)
        splits_a_block = has_blocks and any(count % TILE for count in rows[:-1])
        if is_narrow or splits_a_block or (_is_full_size(spec) and (is_ragged or shrinks_groups)):
            found.update(name for name in unit if name in groups)
    return found


def kinds(names: set[str]) -> str:
    """Lists the last parts of these layers' names, for a message."""
    return some(sorted({name.rpartition(".")[2] for name in names}))


def _lacking_kernel(group: Group) -> str | None:
    weights, inputs = group.weights, group.inputs
    if weights.strategy == BLOCK and (weights.height, weights.size) != (TILE, TILE):
        return "blocks other than 128 by 128"
    if weights.floating:
        return None
    if weights.strategy == GROUP and weights.size not in MARLIN_GROUPS:
        return f"integers in groups of {weights.size}"
    if inputs is None:
        return "integer weights with one scale" if weights.strategy == TENSOR else None
    if not weights.symmetric:
        return "zero points in the weights of a layer whose inputs are quantized"
    fitting = (CHANNEL, TENSOR) if weights.bits == 8 else (CHANNEL, GROUP)
    if weights.strategy not in fitting or inputs.size or (weights.bits == 4 and inputs.strategy != TOKEN):
        return f"{weights.bits}-bit weights by {weights.strategy} with inputs by {inputs.strategy}"
    return None


def _runs_experts(group: Group) -> bool:
    weights, inputs = group.weights, group.inputs
    if weights.floating and weights.bits == 4:
        return True
    if inputs is None:
        return not weights.floating and weights.strategy != TENSOR
    if not weights.floating:
        return weights.bits == 8 and weights.symmetric and (weights.strategy, inputs.strategy) == (CHANNEL, TOKEN)
    return weights.strategy == BLOCK or (weights.strategy, inputs.strategy) in ((TENSOR, TENSOR), (CHANNEL, TOKEN))


def experts_refusal(spec: ModelSpec, groups: Mapping[str, Group]) -> str | None:
    """Says why vLLM could not run the experts, stacked or as lists of linear layers, or returns None if it can."""
    experts = tuple(f"{name}." for layer in spec.layers.values() for name in layer.experts)
    for group in (group for name, group in groups.items() if f"{name}.".startswith(experts)):
        if not _runs_experts(group):
            inputs = f"inputs by {group.inputs.strategy}" if group.inputs else "unquantized inputs"
            return f"vLLM has no kernel for experts in {group.scheme} (weights by {group.weights.strategy}, {inputs})"
    return None


def verify(spec: ModelSpec, groups: Mapping[str, Group]) -> None:
    """Refuses a scheme for experts that vLLM has no kernel for."""
    if cause := experts_refusal(spec, groups):
        raise ShardwrightError(f"{cause}; use W4A16, W8A16, FP8_DYNAMIC or MXFP4")


def warn(
    spec: ModelSpec, layers: Mapping[str, nn.Module], groups: Mapping[str, Group], storages: Mapping[str, str]
) -> None:
    """Warns of choices that the user made explicitly, and that transformers would load but vLLM might not."""
    inside = (group for name, group in groups.items() if name != spec.embedding_name)
    for cause in dict.fromkeys(filter(None, map(_lacking_kernel, inside))):
        log.warning(f"vLLM's fast kernels lack {cause}, so it may refuse this model; transformers will load it")
    schemes, said = {name: group.roundings for name, group in groups.items()}, set()
    for unit in _units(layers):
        parts = ", ".join(name.rpartition(".")[2] for name in unit)
        if len(set(map(schemes.get, unit))) > 1 and parts not in said:
            said.add(parts)
            log.warning(
                f"vLLM will refuse this model, since it fuses {parts} of {unit[0].rpartition('.')[0]}, which differ; "
                "give them one scheme, or ignore them all"
            )
    if table := groups.get(spec.embedding_name):
        is_plain = table.weights.symmetric and table.weights.strategy != TENSOR
        if not is_plain or storages[spec.embedding_name] != "pack-quantized":
            log.warning(
                "vLLM will refuse this embedding, as it reads only packed, symmetric integers; use W4A16 or W8A16, "
                "with one group size for it and the other layers, or remove Embedding from the targets"
            )
