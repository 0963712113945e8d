"""Checks any module under a sharding map, on the user's inputs. The loss is the distance of its outputs from noise."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError, brief
from shardwright.jobs.check import timing
from shardwright.jobs.check.compare import compare
from shardwright.jobs.check.reference import Reference, Truth, descend, sgd_rates
from shardwright.jobs.check.report import LIMIT, Departure, Result
from shardwright.maps.apply import distribute
from shardwright.maps.moves import whole
from shardwright.runtime import private
from shardwright.runtime.comm import control, job
from shardwright.weights.pieces import Piece

NAME = "sharding map"


class MapCheck:
    """Compares a module under a sharding map with the same module on one device."""

    def __init__(
        self,
        module: nn.Module,
        sharding_map: Any,
        mesh: Any,
        inputs: Any,
        dtype: str,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        if inputs is None:
            raise ShardwrightError(
                "a sharding map is checked on your inputs; pass inputs=, as a tensor, a tuple or a dict"
            )
        self._module, self._dtype, self._limit = module, getattr(torch, dtype), LIMIT[dtype]
        self._device, self._map, self._transform = job.join().device, (sharding_map, mesh), transform
        args = () if isinstance(inputs, Mapping) else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        self._inputs = args, dict(inputs) if isinstance(inputs, Mapping) else {}
        first = next((x for x in private.leaves(self._inputs) if isinstance(x, Tensor)), torch.empty(1))
        self.tokens = first.shape[: -1 if first.is_floating_point() else None].numel()

    def _copy(self, dtype: torch.dtype) -> nn.Module:
        made = copy.deepcopy(self._module).to(self._device).eval()
        for parameter in made.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        return made

    def _subject(self) -> nn.Module:
        distribute(made := self._copy(self._dtype), *self._map)
        return (self._transform(made) if self._transform else None) or made

    def _run(self, module: nn.Module) -> tuple[Tensor, dict[str, Tensor]]:
        dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
        args, kwargs = private.map_tensors(
            lambda x: x.to(self._device, dtype if x.is_floating_point() else x.dtype), self._inputs
        )
        found = [
            whole(x) for x in private.leaves(module(*args, **kwargs)) if isinstance(x, Tensor) and x.is_floating_point()
        ]
        generator = torch.Generator().manual_seed(0)
        losses = [(x.float() - torch.randn(x.shape, generator=generator).to(x.device)).square().mean() for x in found]
        loss = torch.stack(losses).sum()
        return loss, {f"output {index}": x.detach() for index, x in enumerate(found) if x.numel() > 1}

    def _gradients(self, module: nn.Module) -> dict[str, Tensor]:
        loss, outputs = self._run(module)
        loss.backward()
        return outputs | {name: p.grad for name, p in reversed(list(module.named_parameters())) if p.grad is not None}

    def _backward(self, module: nn.Module) -> Tensor:
        (loss := self._run(module)[0]).backward()
        return loss.detach()

    def _descend(self, module: nn.Module, rate: float, losses: list[float]) -> dict[str, Tensor]:
        losses[:], masters = descend(module, partial(self._backward, module), rate)
        return masters

    def _rate(self) -> tuple[float, list[float]]:
        module, losses = self._copy(torch.float32), list[float]()
        for rate in sgd_rates(module, self._run(module)[0]):
            self._descend(self._copy(torch.float32), rate, losses)
            if losses == sorted(set(losses), reverse=True):
                break
        return rate, losses

    def _compared(self, result: Result, work: Callable[[nn.Module], dict[str, Tensor]]) -> Result:
        subject, truths = self._subject(), dict[str, Truth]()

        def measure() -> None:
            for index, module in enumerate(Reference(self._copy, self._dtype, self._device).models()):
                for name, value in work(module).items():
                    if index:
                        truths[name].widen(value)
                    else:
                        truths[name] = Truth.of(value)

        control.from_first("sw.check", measure)
        ours = [Piece.whole(name, whole(x.detach())) for name, x in work(subject).items()]
        result.comparisons = compare("inputs", ours, truths, self._limit)
        if failure := next((c for c in result.comparisons if not c.passed), None):
            forward, (module, _, leaf) = failure.what.startswith("output "), failure.what.rpartition(".")
            where = (
                ("the module", "forward", failure.what)
                if forward
                else (module or "the module", "backward", f"the gradient of its {leaf}")
            )
            result.departure, result.passed = Departure(*where, failure.ranks[0], failure.ranks, failure.ratio), False
        return result

    def _timed(self, result: Result, module: nn.Module, iterations: int, alone: bool) -> Result:
        def step() -> None:
            self._gradients(module)
            module.zero_grad()

        result.forward = timing.measure(torch.no_grad()(lambda: self._run(module)), iterations, self.tokens, alone)
        result.forward_backward = timing.measure(step, iterations, self.tokens, alone)
        return result

    def _verify_inputs(self) -> None:
        try:
            with torch.no_grad():
                self._run(self._copy(torch.float32))
        except Exception as error:  # whatever the module's own code raises
            raise ShardwrightError(
                f"the module does not give floating outputs on these inputs ({brief(error)}); check them"
            ) from None

    def results(self, modes: list[str], iterations: int) -> Iterator[Result]:
        control.from_first("sw.check", self._verify_inputs)
        if "benchmark" in modes:
            yield self._timed(Result(NAME, "benchmark"), self._subject(), iterations, False)
            yield control.from_first(
                "sw.check",
                lambda: self._timed(Result("one device", "benchmark"), self._copy(self._dtype), iterations, True),
            )
        if "correctness" in modes:
            yield self._compared(Result(NAME, "correctness"), self._gradients)
        if "learning" in modes:
            result, losses = Result(NAME, "learning"), list[float]()
            rate, result.reference_losses = control.from_first("sw.check", self._rate)
            self._compared(result, lambda module: self._descend(module, rate, losses))
            result.require_falling(control.gather("sw.check", losses)[0])
            yield result
