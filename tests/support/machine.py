"""A seeded state machine of ordinary calls on a laid-out model, beside plain transformers."""

import copy
import io
import random
from contextlib import contextmanager

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import shardwright as sw
from tests.support import oracle, tiny
from tests.support.equal import assert_close, whole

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
                assert_close(self.model(ids.to(self.model.device)).logits, self.plain(ids).logits, "logits")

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
