"""Tiny sequence classifiers, and what plain transformers makes of each document alone."""

import torch
from transformers import AutoModelForSequenceClassification

from tests.support import oracle, tiny

# Each kind of problem, and its count of outputs.
PROBLEMS = {"regression": 1, "single_label_classification": 3, "multi_label_classification": 4}


def model(family="llama", num_labels=3, **config):
    made = AutoModelForSequenceClassification.from_config(tiny.config(family, num_labels=num_labels, **config))
    return tiny.randomize(made).eval()


def load(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return AutoModelForSequenceClassification.from_pretrained(folder, **options).eval()


def batches(padding):
    """Padded and packed. Some documents end in the padding token, have it inside, or are nothing else."""
    padded, packed = tiny.padded(), tiny.packed()
    del padded["labels"]
    if padding is not None:
        padded["input_ids"][0, -2:] = padded["input_ids"][1, 3] = packed["input_ids"][0, 4] = padding
        packed["input_ids"][1, 0] = padding
    return [padded, packed]


def labels(problem, count, width):
    generator = torch.Generator().manual_seed(count)
    if problem == "single_label_classification":
        return torch.randint(width, (count,), generator=generator)
    values = torch.randn(count, width, generator=generator)
    return (values > 0).float() if problem == "multi_label_classification" else values.squeeze(1)


def run(plain, batch, loss_fn=None):
    """The mean of each document's own loss, the scores, and every gradient."""
    plain.zero_grad()
    rows = [batch["input_ids"][row, columns][None] for row, columns in oracle.documents(batch)]
    given = batch["labels"].split(1) if "labels" in batch else [None] * len(rows)
    outputs = [plain(input_ids=ids, labels=own, use_cache=False) for ids, own in zip(rows, given, strict=True)]
    scores = torch.cat([output.logits for output in outputs])
    loss = loss_fn(scores) if loss_fn else torch.stack([x.loss for x in outputs if x.loss.isfinite()]).mean()
    loss.backward()
    grads = {name: p.grad for name, p in plain.named_parameters(remove_duplicate=False)}
    norm = float(sum(grad.square().sum() for grad in grads.values() if grad is not None).sqrt())
    return oracle.Expected(loss.detach(), scores.detach(), None, grads, norm)


def labelled(batch, problem, width):
    return batch | {"labels": labels(problem, len(list(oracle.documents(batch))), width)}
