"""Small updates on a 16-bit checkpoint, and how much of them a saved model keeps."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import shardwright as sw
from tests.support import tiny

WIDE = {"hidden_size": 144, "intermediate_size": 211}


def source(folder, dtype=torch.bfloat16, family="llama", **config):
    tiny.model(family, **WIDE | config).to(dtype).save_pretrained(folder)
    return str(folder)


def tensors_in(folder):
    return {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}


def update(before, after):
    """Of all the tensors that both have, as one vector."""
    return torch.cat([(after[key].double() - before[key].double()).flatten() for key in sorted(before.keys() & after)])


def kept(start, trained, saved):
    """The share of the trained update that the saved weights have."""
    wanted, found = update(start, trained), update(start, saved)
    return float(wanted @ found / (wanted @ wanted))


def nudge_and_save(folder, layout, out, dtype=None):
    """Moves each weight by a hundredth of its gap in bfloat16 or so, and by the same under any layout."""
    model = sw.load(folder, layout, "float32")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 2**-14)
    sw.save(model, out, dtype)
