"""Matches a checkpoint that may be quantized to a model. No quantized tensor gets through without its scales."""

import re

import torch
from torch import nn

from shardwright.errors import ShardwrightError, brief
from shardwright.families import internals
from shardwright.families.internals import Conv1D
from shardwright.weights import experts, keys
from shardwright.weights.files import Readable
from shardwright.weights.quantized.readables import QuantizedWeight
from shardwright.weights.quantized.readers import READERS
from shardwright.weights.quantized.scheme import KNOWN, Scheme

# These are for a server's activations and cache, and say nothing of the weights.
ACTIVATIONS = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point|amax)(_ub)?$|\.qscale_act$|\.[kv]_bias$"
)
COMPANIONS = re.compile(
    r"(weight|_proj)_(scale|zero_point|packed|codebook|g_idx|blocks)\w*$|\.(qweight|qzeros|scales|W_q|codebooks|SCB"
    r"|absmax|pre_quant_scale|bitmask)$|\.weight\._\w+$"
)


def decoded(stored: dict[str, Readable], scheme: Scheme) -> dict[str, Readable]:
    """Replaces the codes and scales of each quantized weight by one readable of its values."""
    left, weights = dict(stored), dict[str, Readable]()
    for reader in READERS:
        try:
            weights.update(reader(left, scheme))
        except KeyError as error:
            raise ShardwrightError(f"the checkpoint's quantized weights lack {error}; fetch it again") from None
        except (ValueError, TypeError, IndexError, ZeroDivisionError, RuntimeError) as error:
            done = tuple(key.removesuffix("weight") for key in weights)
            taken = (key for key in stored if key not in left and not key.startswith(done))
            raise _unknown(next(taken, "a weight"), brief(error)) from None
    return left | weights


def match(model: nn.Module, stored: dict[str, Readable], scheme: Scheme) -> keys.Match:
    """Matches a checkpoint to a model, as `keys.match` does, after decoding its quantized weights."""
    if any(p.element_size() == 1 for p in model.parameters()):  # the user's own quantized layers take what is stored
        return keys.match(model, stored)
    weights = decoded(stored, scheme)
    found = keys.match(model, experts.stacked(weights) if internals.separate_experts(model) else weights)
    if scheme and any(map(experts.SEPARATE.fullmatch, found.unused)):
        found = keys.match(model, weights, experts.converters())
        # A save of their values must stack them as the family does, or transformers could not load it.
        usual = filter(experts.are_stacked_by, internals.usual_conversions(model))
        found.conversions += [] if any(map(experts.are_stacked_by, found.conversions)) else usual
    if scheme or len(weights) < len(stored):
        found.activations = _activations(found)
        found.unused = {key: source for key, source in found.unused.items() if not ACTIVATIONS.search(key)}
        found.unexpected = [key for key in found.unexpected if key in found.unused]
    if odd := next(filter(COMPANIONS.search, found.unused), None):
        raise _unknown(odd, "it belongs to no weight that we can decode")
    for name, parameter in model.named_parameters():
        source = found.tensors.get(name)
        if isinstance(source, QuantizedWeight) and source.is_linear:
            if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D):
                found.tensors[name] = source.turned()
        elif source is not None and parameter.is_floating_point():
            for part in keys.parts_of(source):
                if part.dtype.itemsize == 1 or (part.dtype == torch.int32 and len(part.shape) > 1):
                    raise _unknown(name, f"it is {part.dtype}, with no scales that we know")
    return found


def _activations(found: keys.Match) -> dict[str, Readable]:
    """A scale lies beside a layer's weight, or one module above it."""
    modules = {key.rsplit(".", up)[0]: name.rsplit(".", up)[0] for up in (2, 1) for name, key in found.keys.items()}
    parts = {key: key.rpartition(".") for key in found.unused if ACTIVATIONS.search(key)}
    return {f"{modules.get(module, module)}.{leaf}": found.unused[key] for key, (module, _, leaf) in parts.items()}


def _unknown(key: str, reason: str) -> ShardwrightError:
    return ShardwrightError(
        f"the checkpoint is quantized in a way that we cannot read: it has {key}, and {reason}. We read {KNOWN}, with "
        "the quantization_config that their tools write; use the unquantized model"
    )
