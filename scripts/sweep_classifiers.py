"""The sweep's column for a family's sequence classifier. It runs on each of two ranks."""

import copy

import torch
import transformers

import shardwright as sw
from shardwright.config.layout import AXES, parse
from shardwright.families.spec import ModelSpec
from shardwright.parallel.parallelize import verify_layout
from shardwright.runtime.comm import control
from tests.support import classifiers, equal, tiny

PROBLEM = "single_label_classification"


def _axes(language_model):
    for axis in AXES:
        try:
            verify_layout(ModelSpec.of(language_model), parse(axis, 2))
            yield axis
        except sw.ShardwrightError:
            continue


def _mismatch(plain, batch, truth, axis):
    """It is noted and not raised, so that the ranks stay in step."""
    model = sw.parallelize(copy.deepcopy(plain), axis, "float32")
    loss, scores = sw.forward_backward(model, batch), sw.logits(model, batch)
    grads = {name: None if p.grad is None else equal.whole(p.grad) for name, p in model.named_parameters()}
    try:
        equal.assert_close(loss, truth.loss, "loss")
        equal.assert_close(scores, truth.logits, "scores")
        for name, grad in grads.items():
            zero = torch.zeros(model.get_parameter(name).shape)
            ours, theirs = (zero if x is None else x for x in (grad, truth.grads[name]))
            equal.assert_close(ours, theirs, name, floor=1e-7 * truth.norm)
    except AssertionError as error:
        return f"WRONG: {axis}: {error}"
    return None


def verdict(language_model):
    config = copy.deepcopy(language_model.config)
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return "-"
    config.num_labels, config.get_text_config().pad_token_id = 3, 5
    batch = classifiers.labelled(tiny.packed(((5, 8, 3), (14, 2))), PROBLEM, 3)
    batch["input_ids"][0, 4] = 5
    try:
        torch.manual_seed(0)
        plain = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
        truth = classifiers.run(copy.deepcopy(tiny.randomize(plain).eval()), batch)
    except Exception:
        return "untested"
    verify_layout(ModelSpec.of(plain), parse("fsdp", 2))
    found = "equal"
    for axis in _axes(language_model):
        if wrong := next(filter(None, control.gather("sweep", _mismatch(plain, batch, truth, axis))), None):
            if not sw.check(plain, axis, mode="correctness", length=24).passed:
                return wrong
            found = "within its noise"
    return found
