"""What transformers' sequence classifiers on decoders have in common: the token that is scored, and the loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, logsigmoid

from shardwright.errors import ShardwrightError, brief

SUFFIX = "ForSequenceClassification"
REGRESSION, ONE_LABEL, SEVERAL_LABELS = "regression", "single_label_classification", "multi_label_classification"
IGNORED = -100


def classifies(config: Any) -> bool:
    """Whether a config is that of a sequence classifier."""
    return any(name.endswith(SUFFIX) for name in config.architectures or ())


def score_layer(model: Any) -> nn.Module | None:
    """Returns the last layer of a sequence classifier, or None for any other model."""
    if not any(kind.__name__.endswith(SUFFIX) for kind in type(model).__mro__):
        return None
    return getattr(model, "score", None) or getattr(model, "classifier", None)


def padding_id(config: Any) -> int | None:
    """Returns the token that the model skips at a document's end."""
    return getattr(config.get_text_config(), "pad_token_id", None)


def scored_tokens(ids: np.ndarray, starts: np.ndarray, config: Any) -> np.ndarray:
    """Returns each document's last token that is not the padding token, also where that is the stop token too."""
    is_real = ids != padding_id(config)
    is_real[starts] = True
    return np.maximum.reduceat(np.arange(len(ids)) * is_real, starts) if len(starts) else starts


def problem_of(config: Any, has_whole_labels: bool) -> str:
    """Returns the kind of loss. Unless the config names it, the labels' type decides, as in transformers."""
    usual = REGRESSION if config.num_labels == 1 else ONE_LABEL if has_whole_labels else SEVERAL_LABELS
    return str(config.problem_type or usual)


def checked_labels(given: Any, documents: int, config: Any) -> np.ndarray:
    """Returns a batch's `labels` as a class for each document (D,), or as real numbers (D, K)."""
    try:
        labels, count = torch.as_tensor(given).detach().cpu(), config.num_labels
    except (ValueError, TypeError, RuntimeError) as error:
        raise ShardwrightError(f"labels is not a table of numbers ({brief(error)}); give each row's own") from None
    problem = problem_of(config, not labels.is_floating_point() and labels.dtype != torch.bool)
    width = 1 if problem == ONE_LABEL else count
    if labels.shape != (documents, width) and (width > 1 or labels.shape != (documents,)):
        wanted = [documents, width] if width > 1 else [documents]
        raise ShardwrightError(
            f"labels has shape {list(labels.shape)}, and {problem} takes {wanted}: a value for each row, or for each "
            "packed document. Several labels a row must be floats"
        )
    if problem != ONE_LABEL:
        return labels.double().reshape(documents, width).numpy()
    classes = labels.long().flatten()
    if (odd := (classes != labels.flatten()) | (classes >= count) | ((classes < 0) & (classes != IGNORED))).any():
        raise ShardwrightError(
            f"labels holds {labels.flatten()[odd][0]:g}; the model has the classes 0 to {count - 1}, and {IGNORED} is "
            "a label to ignore"
        )
    return classes.numpy()


def losses(scores: Tensor, labels: Tensor, problem: str) -> Tensor:
    """Returns each document's loss, from its scores (D, K) and its labels as `checked_labels` gives them."""
    if problem == ONE_LABEL:
        return cross_entropy(scores, labels, reduction="none")
    if problem == REGRESSION:
        return (scores - labels.to(scores.dtype)).square().mean(1)
    return binary_cross_entropy_with_logits(scores, labels.to(scores.dtype), reduction="none").mean(1)


def made_up_labels(documents: int, config: Any) -> Tensor:
    """Returns labels that suit the model, for probes and checks."""
    generator, count = torch.Generator().manual_seed(0), config.num_labels
    if problem_of(config, True) == ONE_LABEL:
        return torch.randint(count, (documents,), generator=generator, device="cpu")
    return torch.rand(documents, count, generator=generator, device="cpu").round()


def divergences(ours: Tensor, theirs: Tensor, config: Any) -> Tensor:
    """Returns KL(ours || theirs) for each document. A regression's score is the mean of a unit normal distribution."""
    if (problem := problem_of(config, True)) == REGRESSION:
        return (ours - theirs).square().sum(1) / 2
    p, q = (x.log_softmax(1) if problem == ONE_LABEL else logsigmoid(torch.cat([x, -x], 1)) for x in (ours, theirs))
    return (p.exp() * (p - q)).sum(1)
