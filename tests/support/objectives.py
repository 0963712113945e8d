"""What it means for other objectives, and for shared prefixes, to equal the oracle. It runs on each rank."""

from pathlib import Path

import torch

import shardwright as sw
from tests.support import oracle, quantized, tiny
from tests.support.equal import assert_close, assert_gradients

EVEN = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def coupled(table):
    sums = table.sum(1)
    return -torch.nn.functional.logsigmoid(0.1 * (sums[0] - sums[1])) + (table / 4).exp().mean() * sums[-1].cos()


def assert_loss_fn(folder, layout, batches=None):
    model, reference = sw.load(folder, layout, "float32"), oracle.load(folder)
    for batch in batches or (tiny.padded(), tiny.packed()):
        expected = oracle.run(reference, batch, coupled)
        for size in (None, 1):
            model.zero_grad()
            assert_close(sw.forward_backward(model, batch, size, loss_fn=coupled), coupled(expected.logprobs), "loss")
            assert_gradients(model, expected)


def divergence(student, teacher, batch):
    total, count = 0, 0
    for row, columns in oracle.documents(batch):
        ids, kept = batch["input_ids"][row, columns][None], batch.get("labels", batch["input_ids"])[row, columns[1:]]
        q, p = (m(input_ids=ids, use_cache=False).logits[0, :-1].double().log_softmax(-1) for m in (student, teacher))
        count += int((kept != -100).sum())
        total = total + (p.exp() * (p - q)).sum(1)[kept != -100].sum()
    return total / count


def assert_distilled(folder, teacher_folder, layout, teacher_layout=None, source=None, **options):
    model, reference = sw.load(folder, layout, "float32"), oracle.load(folder)
    teacher = sw.load(source or teacher_folder, teacher_layout or layout, "float32", trainable=False, **options)
    theirs = oracle.load(teacher_folder).requires_grad_(False)
    for batch, size in [(tiny.padded(), 2), (tiny.packed(), None), (forked(), None)]:
        expected = oracle.run(reference, batch, lambda _, batch=batch: divergence(reference, theirs, batch))
        model.zero_grad()
        loss = sw.forward_backward(model, batch, size, teacher=teacher)
        assert_close(loss, divergence(reference, theirs, batch), "KL")
        assert_gradients(model, expected)


def packed_teacher(folder, scratch):
    """The checkpoint, and its dequantized twin."""
    return quantized.store(Path(folder), scratch, *quantized.FORMATS["block fp8"])


def forked():
    """Two prompts with their answers in turns. Answers share more, one is the bare prompt, and two are the same."""
    first, second, more = (tiny.ids(1, length, length)[0].tolist() for length in (21, 11, 9))
    rows = [[*first, 5, 6, 7], [*second, 8], first + more + [9, 10], [*second, 11, 12, 13], first + more + [14], first]
    rows.append(rows[0])
    ids = torch.tensor([[0] * (index % 2) + row + [0] * (33 - len(row) - index % 2) for index, row in enumerate(rows)])
    labels = ids.masked_fill((ids == 0) | (ids % 5 == 0), -100)
    labels[0, :21] = -100
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
