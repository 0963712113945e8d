"""The sweep's rows for vision-language classes on batches with images. It runs on each of two ranks."""

import re
import tempfile

import torch

import shardwright as sw
from shardwright.families.spec import ModelSpec
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import control
from tests.support import equal, generating, oracle, seeing


def laid_out(made, folder, axis, train_towers):
    """A mismatch is noted and not raised, so that the ranks stay in step."""
    (batch, media), verdict = made.mixed(), "equal"
    truth = made.expected(batch, media)
    model = sw.load(folder, axis, "float32", train_towers=train_towers, grad_checkpoint=axis in ("ring", "tpsp", "ep"))
    loss, logits = sw.forward_backward(model, batch), sw.logits(model, batch)
    grads = {name: None if p.grad is None else equal.whole(p.grad) for name, p in model.named_parameters()}
    used = dict(oracle.without_towers(oracle.load(folder)).named_parameters()) if not train_towers else truth.grads
    try:
        equal.assert_close(loss, truth.loss, "loss")
        equal.assert_close(logits, truth.logits, "logits")
        for name in (name for name in grads if name in used):
            zero = torch.zeros(model.get_parameter(name).shape)
            ours, theirs = (zero if grad is None else grad for grad in (grads[name], truth.grads[name]))
            equal.assert_close(ours, theirs, name, floor=1e-7 * truth.norm)
    except AssertionError as error:
        verdict = f"WRONG: {error}"
    every = control.gather("sweep", (verdict, set(grads)))
    if train_towers and (absent := set(dict(made.model.named_parameters())).difference(*(x for _, x in every))):
        return f"WRONG: {min(absent)} is on no rank"
    wrong = [theirs for theirs, _ in every if theirs != "equal"]
    return wrong[0] if wrong else "equal, gathered" if state_of(model).packing.gathering else "equal"


def assert_as_forward(made, prompts, found):
    for given, (one,) in zip(map(dict, prompts), found, strict=True):
        answer = torch.tensor([one.token_ids])
        for name in (name for name in given if name.endswith(("ids", "attention_mask"))):
            more = answer if name == "input_ids" else torch.full_like(answer, name == "attention_mask")
            given[name] = torch.cat([given[name], more], 1)
        table = made.model(**given).logits[0, -answer.shape[1] - 1 : -1].log_softmax(-1)
        equal.assert_close(torch.tensor(one.logprobs), table.gather(1, answer.T)[:, 0], "log-probabilities")


def sampled(made, folder):
    documents = seeing.prompts(made)[:4]
    with generating.small(4):
        prompts = list(map(made.prompt, documents))
        found = sw.generate(sw.load(folder, "fsdp", "float32"), prompts, max_new_tokens=3, temperature=1, stop=[])
    try:
        try:
            seeing.assert_sampled(made, documents, found)
        except AssertionError:  # Qwen3-VL-MoE's `generate` differs from its own whole forward
            assert_as_forward(made, prompts, found)
    except AssertionError as error:
        return f"WRONG: {error}"
    return "equal"


def _verdict(made, folder, column):
    if column in ("classifier", "quantize", "save"):
        return "-"
    if column == "ep" and not any(layer.experts for layer in ModelSpec.of(made.model).layers.values()):
        return "-"
    try:
        if column == "sample":
            return sampled(made, folder)
        found = [laid_out(made, folder, column, trained) for trained in (True, False)[: 1 + (column == "fsdp")]]
        return min(found)  # WRONG sorts first
    except sw.ShardwrightError as error:
        return "refused: " + re.sub(r"^/\S+", "the saved model", str(error))


def verdicts(name, columns):
    with tempfile.TemporaryDirectory() as own:
        folder = control.gather("sweep", own, patient=True)[0]
        try:
            made = seeing.build(name)
            made.model.save_pretrained(folder)  # which rank 0 alone does
            control.gather("sweep", None, patient=True)
            batch, media = made.mixed()
            reopened = oracle.run(oracle.load(folder), batch, media=media)
            equal.assert_close(reopened.logits, made.expected(batch, media).logits, "its own copy")
        except Exception as error:
            found = {"build": f"{type(error).__name__}: {str(error)[:200]}"}
        else:
            found = {column: _verdict(made, folder, column) for column in columns}
        return control.gather("sweep", found, patient=True)[0]
