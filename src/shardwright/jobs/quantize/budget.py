"""How much memory a quantization needs, and so where its activations wait and how many stay paused in a block."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwright.config.quantize import QuantizeOptions
from shardwright.errors import ShardwrightError
from shardwright.jobs.quantize import search
from shardwright.jobs.quantize.stack import Stack
from shardwright.jobs.quantize.targets import Targets, weights_of
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import size_text
from shardwright.weights.offload import USABLE, parse_size

TOKENS_AT_ONCE = {"cpu": 1024}
ACCELERATOR_TOKENS_AT_ONCE = 4096


def tokens_at_once(device: torch.device, is_twinned: bool) -> int:
    """Returns the number of tokens in a micro-batch on this device. A twinned one runs through two models at once."""
    return TOKENS_AT_ONCE.get(device.type, ACCELERATOR_TOKENS_AT_ONCE // (1 + is_twinned))


class Tokens(NamedTuple):
    """The sizes of a rank's samples."""

    calibrating: int
    twinned: int  # of those, the ones that also run through the original
    held_out: int
    at_once: int  # in both models together


@dataclass(frozen=True)
class Budget:
    """The memory plan of a quantization."""

    place: str  # of the hidden states between blocks
    paused: int  # tokens, in both models
    peak: int  # bytes of tensors on a device


def _free(device: torch.device) -> int:
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1
    return int(USABLE * usage.free_bytes(device) / sharing)


def room(settings: QuantizeOptions, device: torch.device) -> int:
    """Returns the bytes that a rank's tensors may take on its device."""
    return _free(device) if settings.max_memory is None else parse_size(settings.max_memory)


def make(
    stack: Stack,
    targets: Targets,
    settings: QuantizeOptions,
    sizes: tuple[int, int],
    tokens: Tokens,
    device: torch.device,
    ranks: int,
) -> Budget:
    """Estimates the peak memory, and chooses where hidden states wait and how many tokens stay paused in a block.

    `sizes` are the bytes of a stored and of a computed value.
    """
    (stored, computed), (calibrating, twinned, held, at_once), recipe = sizes, tokens, targets.recipe
    spec, before = stack.spec, {name: stack.spec.model.get_parameter(name) for name in stack.chain.before}
    total = calibrating + twinned + held * 2  # of hidden states, in the quantized model and in the original
    width, model = spec.embedding.weight.shape[1], spec.model
    width = max(width, getattr(spec.config, "hidden_size", width))
    inside = [(name, module) for name, module in targets.modules.items() if module is not spec.embedding]
    shapes = [model.get_parameter(w).shape[-2:] for pair in inside for w in weights_of(*pair)] or [(width, width)]
    inner = max(map(max, shapes))
    block = max(layer.parameters for layer in spec.layers.values())
    # The block as stored, as computed and as dequantized, and its codes. Smoothed weights are in float32.
    weights = block * (stored + computed * (stored != computed) + computed + 1 + 4 * bool(recipe.smoothing))
    weights += block * computed * bool(recipe.smoothing and held)  # as it was before smoothing
    # Two matrices the size of a Hessian; a rank's rows, their errors and their drift; and layers joined by their input.
    hessians = 8 if recipe.solves else 0
    solving = max(
        hessians * n * n + r * n * ((12 if recipe.solves else 8) // ranks + 6) for r, n in map(sorted, shapes)
    )
    if recipe.uses("gptaq"):
        weights += sum(search.kept_bytes(-(-rows // ranks), device) for rows, _ in set(shapes))
    routed = spec.top_k if any(layer.experts for layer in spec.layers.values()) else 1
    running = at_once * ((6 * width + 3 * inner) * computed * (routed or 1) + 4 * inner)
    ends = max(spec.embedding.weight.numel(), sum(p.numel() for p in before.values())) * (
        stored + computed * (stored != computed)
    )
    ends += spec.embedding.weight.numel() * 14 * (len(inside) < len(targets.modules))
    least = max(weights + max(solving, solving // 2 + running), (ends + running) * bool(total))

    limit, waiting = room(settings, device), width
    if stack.chain.sharing:
        # Each block's own embedding waits too, and what blocks leave for others stays on the device.
        waiting = max(width, sum(p.shape[-1] for name, p in before.items() if "embed" in name))
        least += total * computed * 4 * max((m.kv_heads * m.head_dim for m in spec.attentions), default=0)
    between = total * waiting * computed
    if least > limit:
        raise ShardwrightError(
            f"one block and its solve need about {size_text(least)}, and a rank has {size_text(limit)}; "
            "raise --max-memory, free some memory, or use --method rtn"
        )
    place: str = settings.offload
    if place == "auto":
        on_host = device.type != "cpu" and between <= _free(torch.device("cpu"))
        place = "device" if least + between <= limit else "cpu" if on_host else "disk"
    least += between * (place in ("device", device.type))
    each = (5 * width + inner) * computed
    paused = max(0, min(calibrating + twinned, (limit - least) // each)) if recipe.needs_samples else 0
    return Budget(place, paused, least + paused * each)
