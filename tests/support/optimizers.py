"""Our optimizers beside their libraries' own, on plain transformers. It runs on each rank."""

import torch

import shardwright as sw
from tests.support import oracle, tiny
from tests.support.equal import assert_close, whole

LR, DECAY = 1e-3, 0.1  # larger steps would let rounding change a token's experts
SIZES = {"hidden_size": 72, "intermediate_size": 131, "attention_bias": False}


class _Experts:
    """torch's Muon takes matrices alone."""

    def __init__(self, stacks):
        self.pairs = [(stack, [torch.nn.Parameter(matrix) for matrix in stack.detach()]) for stack in stacks]

    def share_gradients(self):
        for stack, matrices in self.pairs:
            for matrix, grad in zip(matrices, stack.grad, strict=True):
                matrix.grad = grad


def of_libraries(model, name):
    named = dict(model.named_parameters())
    if name == "muon":
        special = [p for key, p in named.items() if ".layers." in key and p.ndim > 1 and ".gate." not in key]
    else:
        special = [p for key, p in named.items() if "embed" not in key and p.ndim > 1 and p.numel() >= 4096]
    rest, experts = [p for p in named.values() if p not in set(special)], _Experts(p for p in special if p.ndim == 3)
    groups = [{"params": [p], "weight_decay": DECAY * (p.ndim > 1)} for p in rest]
    if name == "muon":
        matrices = [p for p in special if p.ndim == 2] + [one for _, some in experts.pairs for one in some]
        own = torch.optim.Muon(matrices, LR, DECAY, adjust_lr_fn="match_rms_adamw")
    else:
        import bitsandbytes

        own = bitsandbytes.optim.AdamW8bit(special, LR, weight_decay=DECAY)
    return [torch.optim.AdamW(groups, LR), own], experts


def assert_equal(folder, name, layout, other, scratch, tolerance, **options):
    """Two steps under `layout`, and a third under `other` from a checkpoint. `tolerance` is of a weight's change."""
    reference = oracle.load(folder)
    start, (theirs, experts) = (
        {k: p.detach().clone() for k, p in reference.named_parameters()},
        of_libraries(reference, name),
    )
    for step, chosen in enumerate([layout, None, other]):
        if chosen:
            model = sw.load(folder, chosen, "float32", **options)
            optimizer = sw.make_optimizer(model, name, lr=LR, weight_decay=DECAY)
        if step == 2:
            sw.load_state(scratch / "state", model, optimizer)
        batch = tiny.plain(6, 40, seed=step)
        sw.forward_backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
        oracle.run(reference, batch)
        experts.share_gradients()
        for one in theirs:
            one.step()
        if step == 1:
            sw.save_state(scratch / "state", model, optimizer)
    expected = dict(reference.named_parameters())
    for key, parameter in model.named_parameters():
        if key in start:  # a tied head has the embedding's name there
            assert_close(whole(parameter).cpu() - start[key], expected[key] - start[key], key, tolerance=tolerance)
