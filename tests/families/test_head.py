"""A second kind of head is one class: here a score for each token, against transformers' token classifier."""

from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import LlamaForTokenClassification

import shardwright as sw
from shardwright.families import spec
from shardwright.families.head import Head
from shardwright.kernels.criteria import kl_divergence
from shardwright.runtime.patching import wrap_forward
from tests.support import tiny
from tests.support.equal import assert_close, whole

LABELS = 3


class TokenScores(Head):
    outputs, own = LABELS, range(LABELS)
    find = staticmethod(lambda model: getattr(model, "score", None))
    split_layers = staticmethod(lambda spec: {})
    probe_labels = staticmethod(lambda ids: ids % LABELS)

    def probe_losses(self, logits, labels):
        return [cross_entropy(logits.flatten(0, 1), labels.flatten())]

    def input_of(self, **inputs):
        with wrap_forward(self.spec.head, lambda _, hidden: hidden):
            return self.spec.model(**inputs, use_cache=False).logits

    def logits(self, hidden):
        return self.spec.head(hidden)

    def gathered(self, logits):
        return logits

    def compare(self, first, second):
        p, q = self.logits(first), self.logits(second)
        return kl_divergence(p, q), (p.argmax(1) == q.argmax(1)).float()

    def label_scores(self, hidden, labels, weights=None, temperature=1.0):
        scores = -cross_entropy(self.logits(hidden), labels, reduction="none")
        return scores if weights is None else (scores * weights).sum()


def classifier():
    torch.manual_seed(0)
    return tiny.randomize(LlamaForTokenClassification(tiny.config(num_labels=LABELS))).eval()


@pytest.mark.parametrize("layout", ["fsdp", "ring", "tpsp", "pp"])
@pytest.mark.sample
def test_a_new_kind_of_head_trains_under_a_layout_with_no_other_change(on_ranks, layout):
    def main():
        plain, ids = classifier(), tiny.ids(2, 12)
        labels = ids.flip(1) % LABELS
        own = labels.roll(-1, 1).index_fill(1, torch.tensor(11), -100)  # a batch has each label one token later
        (expected := plain(input_ids=ids, labels=own).loss).backward()
        with patch.object(spec, "HEADS", (*spec.HEADS, TokenScores)):
            model = sw.parallelize(classifier(), layout)
        assert_close(sw.forward_backward(model, {"input_ids": ids, "labels": labels}), expected, "loss")
        for name, parameter in model.named_parameters():
            assert_close(whole(parameter.grad), plain.get_parameter(name).grad, name, floor=1e-7)

    on_ranks(2, main)
