"""The losses of sequence classifiers: transformers' own, and that of a reward model, as TRL has it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from shardwright.errors import ShardwrightError
from shardwright.families import classifier
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control
from shardwright.runtime.memory import transfer
from shardwright.step import scoring
from shardwright.step.batch import IGNORED, Batch
from shardwright.step.objectives import PART, ByRows, CrossEntropy, Loss, Objective, Totals
from shardwright.step.preferences import wins
from shardwright.step.shares import MicroBatch, Work


def usual(state: ParallelState, count: float | None = None) -> Objective:
    """Returns the loss that the model itself has in transformers. Its sum is divided by `count`, if that is given."""
    return Classification(count) if state.head.pools else CrossEntropy(count)


@dataclass
class Classification(Objective):
    """The mean over documents of the squared error, the cross-entropy or the binary cross-entropy."""

    count: float | None = None  # as `CrossEntropy`'s

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        batch, config = work.batch, state.spec.model.config
        labels = control.together(self.name, lambda: _labels(batch)) if work.local else _labels(batch)
        config.problem_type = problem = classifier.problem_of(config, labels.ndim == 1)  # kept, as in transformers

        def head(micro: MicroBatch, hidden: Tensor) -> Tensor:
            own = labels[batch.documents[micro.labelled_tokens]]
            own = own.astype(np.float32) if own.ndim > 1 and state.options.dtype != torch.float64 else own
            losses = classifier.losses(scoring.label_scores(state, micro, hidden), micro.on_device(own), problem)
            return losses.sum() / (self.count or max(1, work.labelled))

        return Loss(head)

    def evaluate(self, state: ParallelState, batch: Any, micro_batch_size: int | None) -> Totals:
        batch = Batch.read(batch, state)
        scores = scoring.logits(state, batch, micro_batch_size).cpu().double().numpy()
        return figures(scores, _labels(batch), state.spec.model.config)


def _labels(batch: Batch) -> np.ndarray:
    if batch.labels is None:
        raise ShardwrightError("a classifier's batch needs labels, with a value for each row; give those, or a loss_fn")
    return batch.labels


def figures(scores: np.ndarray, labels: np.ndarray, config: Any) -> Totals:
    """Returns the loss, with the error or with the accuracy and the macro F1, as scikit-learn defines them."""
    if (problem := classifier.problem_of(config, labels.ndim == 1)) == classifier.ONE_LABEL:
        scores, labels = scores[labels != IGNORED], labels[labels != IGNORED]
    losses = classifier.losses(torch.from_numpy(scores), torch.from_numpy(labels), problem).numpy()
    if problem == classifier.REGRESSION:
        return Totals.of({"loss": losses, "mean_absolute_error": np.abs(scores - labels).mean(1)})
    if problem == classifier.ONE_LABEL:
        said, meant = (x[:, None] == np.arange(scores.shape[1]) for x in (scores.argmax(1), labels))
    else:
        said, meant = scores > 0, labels > 0.5
    hits, counts = (said & meant).sum(0), said.sum(0) + meant.sum(0)
    by_class = {f"macro_f1{PART}{at}": (2.0 * int(hits[at]), int(counts[at])) for at in np.flatnonzero(counts)}
    return Totals.of({"loss": losses, "accuracy": (said == meant).all(1)}) + Totals(by_class)


@dataclass
class BradleyTerry(ByRows):
    """Each row has a chosen and a rejected document. Its loss is -log sigmoid(their scores' difference - margin)."""

    margins: np.ndarray  # by which each row's chosen document is to lead
    centering: float = 0.0  # the weight of the square of the two scores' sum

    def losses(self, sums: Tensor) -> Tensor:
        chosen, rejected = sums[::2], sums[1::2]
        lead = chosen - rejected - transfer.upload(self.margins, sums.device)
        return self.centering * (chosen + rejected).square() - logsigmoid(lead)

    def describe(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        chosen, rejected = sums.reshape(-1, 2).T
        lead = chosen - rejected
        return {"accuracy": wins(lead), "margin": lead, "chosen_reward": chosen, "rejected_reward": rejected}
