"""A laid-out model is right or it raises, whatever is done to it, and an error leaves it usable."""

import copy
import io
import random
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import shardwright as sw
from tests.support import oracle, tiny
from tests.support.equal import assert_close, assert_gradients, assert_step, whole

REFUSED = sw.ShardwrightError


class Machine:
    """Does each call to a laid-out model and to a plain one. Every rank draws the same calls."""

    def __init__(self, folder, out, layout, seed, **options):
        self.model, self.plain = sw.load(folder, layout, "float32", **options), oracle.load(folder)
        self.optimizers = [torch.optim.SGD(m.parameters(), 0.05, 0.5) for m in (self.model, self.plain)]
        self.random, self.out, self.staged = random.Random(seed), out, "pp" in layout

    def batch(self):
        return self.random.choice([tiny.plain, tiny.padded, tiny.packed])(seed=self.random.randrange(99))

    def add_to_plain(self, batch, objective=None):
        earlier = {p: p.grad for p in self.plain.parameters() if p.grad is not None}
        expected = oracle.run(self.plain, batch, objective)
        for parameter, grad in earlier.items():
            parameter.grad = grad if parameter.grad is None else parameter.grad + grad
        return expected

    def do_accumulate(self):
        batch, size = self.batch(), self.random.choice([None, 1, 2])
        assert_close(sw.forward_backward(self.model, batch, size), self.add_to_plain(batch).loss, "loss")

    def do_own_loss(self):
        batch = self.batch()
        if self.staged:
            with pytest.raises(REFUSED, match="no gradient under pp"):
                sw.token_logprobs(self.model, batch)
            return
        (sw.token_logprobs(self.model, batch).square().mean() / 9).backward()
        self.add_to_plain(batch, lambda table: table.square().mean() / 9)

    def do_abandoned_forward(self):
        if not self.staged:
            sw.token_logprobs(self.model, self.batch())

    def do_step(self):
        norm = clip_grad_norm_(self.plain.parameters(), 1.0)
        assert_close(sw.clip_grad_norm(self.model, 1.0), norm, "norm")
        for optimizer in self.optimizers:
            optimizer.step()

    def do_step_before_backward(self):
        if not self.staged:
            table = sw.token_logprobs(self.model, self.batch())
            self.do_step()
            with pytest.raises(REFUSED, match="weights have changed"):
                table.sum().backward()

    def do_zero_grad(self):
        to_none = self.random.random() < 0.7
        for model in (self.model, self.plain):
            model.zero_grad(to_none)

    def do_evaluate(self):
        batch = self.batch()
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            found = sw.token_logprobs(self.model, batch)
        assert_close(found, oracle.run(copy.deepcopy(self.plain), batch).logprobs, "log-probabilities")

    def do_direct_call(self):
        ids = tiny.ids(2, 5)
        with torch.no_grad():
            if self.staged:
                with pytest.raises(REFUSED, match=r"use sw\.logits"):
                    self.model(ids)
            else:
                assert_close(self.model(ids).logits, self.plain(ids).logits, "logits")

    def do_change_mode(self):
        self.model.train(self.random.random() < 0.5)

    def do_cast_and_back(self):
        self.model.double().float().to(self.model.device)

    def do_freeze_or_thaw(self):
        trains = self.random.random() < 0.5
        for model in (self.model, self.plain):
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(trains or "mlp" not in name)

    def do_scale_in_place(self):
        with torch.no_grad():
            for parameter in (*self.model.parameters(), *self.plain.parameters()):
                parameter.mul_(0.99)

    def do_reload_state_dict(self):
        self.model.load_state_dict({name: x.clone() for name, x in self.model.state_dict().items()})

    def do_copy(self):
        with pytest.raises(REFUSED, match=r"call sw\.load again"):
            copy.deepcopy(self.model)

    def do_pickle(self):
        with pytest.raises(REFUSED, match=r"call sw\.save"):
            torch.save(self.model, io.BytesIO())

    def do_bad_batch(self):
        with pytest.raises(REFUSED):
            sw.forward_backward(self.model, {"input_ids": torch.tensor([[5, 9999]])})

    def do_run_out_of_memory(self):
        """On all ranks, in a forward or a backward. As in PyTorch, the gradients are then worth nothing."""
        if self.staged:
            return  # a layer is on one stage, and an error on one rank alone ends a job
        with failing(self.model.model.layers[self.random.randrange(3)], self.random.random() < 0.5):
            sw.forward_backward(self.model, tiny.plain(4), self.random.choice([None, 1]))
        for model in (self.model, self.plain):
            model.zero_grad()

    def do_save(self):
        sw.save(self.model, self.out / "model")
        for name, value in oracle.load(self.out / "model").state_dict().items():
            assert_close(value, self.plain.state_dict()[name], name)
        sw.logits(self.model, tiny.plain())  # all ranks have read it before the next save

    def do_save_and_load_state(self):
        sw.save_state(self.out / "state", self.model, self.optimizers[0])
        sw.load_state(self.out / "state", self.model, self.optimizers[0])

    def verify(self):
        for name, parameter in self.model.named_parameters():
            theirs = self.plain.get_parameter(name)
            assert_close(whole(parameter), theirs, name)
            assert (parameter.grad is None) == (theirs.grad is None), name
            if theirs.grad is not None:
                assert_close(whole(parameter.grad), theirs.grad, f"{name}'s gradient", floor=1e-6)


@contextmanager
def failing(layer, in_backward):
    def fail(*_):
        raise torch.OutOfMemoryError

    def hook(module, args, output):
        output.register_hook(fail) if in_backward else fail()

    with layer.mlp.register_forward_hook(hook), pytest.raises(torch.OutOfMemoryError):
        yield


def run_machine(folder, out, layout, seed, **options):
    machine, done = Machine(folder, out, layout, seed, **options), []
    calls = [name for name in dir(machine) if name.startswith("do_")] + ["do_accumulate", "do_step"] * 3
    for name in machine.random.sample(calls, len(calls)):
        done.append(name)
        try:
            getattr(machine, name)()
            machine.verify()
        except Exception as error:
            error.add_note(f"after {done}")
            raise


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"grad_checkpoint": True}, {"zero": 2}, {"cpu_offload": True}], ids=str)
@pytest.mark.parametrize("layout", ["fsdp", "ddp", "ring", "tpsp", "pp"])
@pytest.mark.sample
def test_any_order_of_ordinary_calls_equals_plain_transformers(on_ranks, folder_of, tmp_path, layout, options, seed):
    on_ranks(2, run_machine, folder_of(), tmp_path, layout, seed, **options)


def test_an_optimizer_that_was_made_too_early_is_refused(on_ranks):
    def main():
        model = tiny.model()
        optimizer = torch.optim.AdamW(model.parameters())
        sw.forward_backward(sw.parallelize(model), tiny.plain())
        with pytest.raises(REFUSED, match=r"made before sw\.parallelize"):
            optimizer.step()
        torch.optim.AdamW(model.parameters(), fused=True).step()

    on_ranks(2, main)


def test_torchs_own_clipping_warns_under_pp_alone(on_ranks, folder_of):
    def main(folder, layout):
        sw.forward_backward(model := sw.load(folder, layout, "float32"), tiny.plain())
        with warnings.catch_warnings(record=True, action="always") as said:
            clip_grad_norm_(model.parameters(), 1.0)
        return any("sw.clip_grad_norm" in str(warning.message) for warning in said)

    assert [on_ranks(2, main, folder_of(), layout) for layout in ("pp", "fsdp")] == [[True] * 2, [False] * 2]


@pytest.mark.parametrize(
    "marks",
    [
        {"cu_seq_lens_q": torch.tensor([0, 5, 13, 16]), "cu_seq_lens_k": torch.tensor([0, 5, 13, 16])},
        {"seq_idx": torch.tensor([[0] * 5 + [1] * 8 + [2] * 3])},
        {"position_ids": tiny.packed(((5, 8, 3),))["position_ids"] + 1},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_documents_are_apart_however_they_are_marked(folder_of, marks):
    batch, model = tiny.packed(((5, 8, 3),)), sw.load(folder_of(), dtype="float32")
    sw.forward_backward(model, {"input_ids": batch["input_ids"]} | marks)
    assert_gradients(model, oracle.run(oracle.load(folder_of()), batch))


def test_changes_after_loading_work_or_name_the_call_to_use(folder_of):
    model, plain = sw.load(folder_of(), dtype="float32"), oracle.load(folder_of())
    assert_step(model, plain, tiny.plain())
    with pytest.raises(REFUSED, match="grad_checkpoint=True"):
        model.gradient_checkpointing_enable()
    with pytest.raises(REFUSED, match=r"before sw\.parallelize"):
        model.resize_token_embeddings(200)

    def halve(module, args, output):
        output.logits = output.logits / 2

    def ban(module, args, output):
        output.logits[..., 7] = -1e4

    with model.register_forward_hook(halve), plain.register_forward_hook(halve):
        assert_step(model, plain, tiny.plain())
    with model.register_forward_hook(ban), pytest.raises(REFUSED, match="put it on the head"):
        sw.forward_backward(model, tiny.plain())
    assert_step(model, plain, tiny.plain())
    sw.load(folder_of(), grad_checkpoint=True).gradient_checkpointing_enable()
