"""Plain transformers in one process, a document at a time. None of our code is in it."""

import sys
from contextlib import suppress
from dataclasses import dataclass

import torch
import transformers


def load(folder, dtype=torch.float32, **options):
    """As the class that it was saved from."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager", **options)


def without_towers(model):
    """Drops the parameters that text gives no gradient."""
    model(input_ids=torch.tensor([[3, 4]]), use_cache=False).logits.sum().backward()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.grad is None:
                setattr(module, name, None)
    return model


def documents(batch):
    """(row, columns) of each document."""
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    for row in range(len(mask)):
        current = []
        for column in mask[row].nonzero()[:, 0].tolist():
            if current and "position_ids" in batch and batch["position_ids"][row, column] == 0:
                yield row, current
                current = []
            current.append(column)
        if current:
            yield row, current


@dataclass
class Expected:
    loss: torch.Tensor
    logits: torch.Tensor
    logprobs: torch.Tensor
    grads: dict
    norm: float


def run(model, batch, objective=None, media=None):
    """The gradients are those of the mean loss, or of `objective(logprobs)`. `media` has each document's own inputs."""
    ids = batch["input_ids"]
    labels = batch.get("labels", ids)
    logprobs, logits, routed, count = torch.zeros(ids.shape, dtype=torch.float64), None, [], 0
    for index, (row, columns) in enumerate(documents(batch)):
        output = model(input_ids=ids[row, columns][None], use_cache=False, **(media[index] if media else {}))
        if logits is None:
            logits = torch.zeros(*ids.shape, output.logits.shape[-1], dtype=output.logits.dtype)
        logits[row, columns] = output.logits[0].detach()
        targets = labels[row, columns[1:]]
        logprobs[row, columns[1:]] = -torch.nn.functional.cross_entropy(
            output.logits[0, :-1].double(), targets, reduction="none"
        )
        count += int((targets != -100).sum())
        routed += getattr(output, "router_logits", None) or []
    loss = -logprobs.sum() / max(count, 1)
    if routed and getattr(model.config, "output_router_logits", False) and hasattr(model, "router_aux_loss_coef"):
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        balance = sys.modules[type(inner).__module__].load_balancing_loss_func
        loss = loss + model.router_aux_loss_coef * balance(tuple(routed), model.num_experts, model.num_experts_per_tok)
    model.zero_grad()
    (loss if objective is None else objective(logprobs)).backward()
    grads = {name: p.grad for name, p in model.named_parameters(remove_duplicate=False)}
    norm = sum(float(p.grad.double().square().sum()) for p in model.parameters() if p.grad is not None) ** 0.5
    return Expected(loss.detach(), logits, logprobs.detach(), grads, norm)


def load_whole(folder):
    """With no missing, unexpected or misshapen key."""
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def load_decoded(folder):
    """compressed-tensors decodes 4-bit floats at the first forward, and to bfloat16 whatever the model's type."""
    model = load_whole(folder)
    with suppress(RuntimeError):
        model(torch.tensor([[3, 4]]))
    for parameter in (p for p in model.parameters() if p.dtype == torch.bfloat16):
        parameter.data = parameter.data.float()
    return model


@torch.no_grad()
def divergence(original, other, ids):
    p, q = (
        model(input_ids=ids, use_cache=False).logits[:, :-1].double().log_softmax(-1) for model in (original, other)
    )
    return float((p.exp() * (p - q)).sum(-1).mean())
