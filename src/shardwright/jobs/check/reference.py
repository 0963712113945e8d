"""Runs the reference for `check`, plain transformers on one device, and measures its rounding noise.

It uses none of our attention, batching or loss code. The true values come from a float32 run. A tensor's noise is its
distance from the same tensor in a rough run, which differs only by rounding. To check bfloat16, the rough run is in
bfloat16. To check float32, it has every weight perturbed by about one unit in the last place, which changes all the
rounding downstream (as in TTrace, arXiv 2506.09280).

Where our matmuls would use oneDNN, so does the rough run. oneDNN's long sums have about twice the rounding error of
MKL's, and more near a trained model's outliers.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from shardwright.data.images.processing import Loader, loader_of
from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.families.vision import interface
from shardwright.families.vision.images import IMAGES, Image
from shardwright.kernels import matmul
from shardwright.parallel.sequence.rotary import length_dependent
from shardwright.runtime import private
from shardwright.runtime.patching import replace_attributes, wrap_forward

Batch = dict[str, Any]
EPSILON = torch.finfo(torch.float32).eps
LEARNING_STEPS = 4


class ClassifierBatch(dict[str, Any]):
    """A batch whose `labels` has a value for each document."""


@dataclass(frozen=True)
class Rows:
    """An unpacked batch: each document is in a row of its own, padded on the right."""

    ids: Tensor
    mask: Tensor
    labels: Tensor
    places: Tensor  # of the real tokens, in the flattened batch
    images: list[tuple[Tensor, list[Loader]]] | None = None  # each document's types and images, if any has some
    is_classified: bool = False  # `labels` are the documents'

    @classmethod
    def of(cls, batch: Batch) -> "Rows":
        """Unpacks a batch, splitting its rows wherever `position_ids` restarts at 0."""
        ids = batch["input_ids"]
        documents: list[Tensor] = []
        for row, real in enumerate(batch.get("attention_mask", torch.ones_like(ids))):
            columns = real.nonzero()[:, 0]
            restarts = (
                (batch["position_ids"][row, columns] == 0).nonzero()[:, 0].tolist() if "position_ids" in batch else []
            )
            documents += [part + row * ids.shape[1] for part in columns.tensor_split(restarts) if len(part)]
        index = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_value=-1)
        labels, is_classified = torch.as_tensor(batch.get("labels", ids)), isinstance(batch, ClassifierBatch)
        labels = labels if is_classified else labels.flatten()[index].masked_fill(index < 0, -100)
        images = _by_document(batch[IMAGES][0], batch[IMAGES][1], documents) if IMAGES in batch else None
        return cls(ids.flatten()[index], (index >= 0).long(), labels, index[index >= 0], images, is_classified)


def _by_document(images: list[Image], types: Any, documents: list[Tensor]) -> list[tuple[Tensor, list[Loader]]]:
    found, left = [], list(map(loader_of, images))
    for document in documents:
        own, taken = torch.from_numpy(types).flatten()[document].long(), list[Loader]()
        while sum(loader.tokens for loader in taken) < own.sum():
            taken.append(left.pop(0))
        found.append((own, taken))
    return found


def _row_by_row(model: Any, rows: Rows, device: torch.device) -> Tensor:
    """The logits of documents with images, each with the tensors that the processor gives for it alone."""
    assert rows.images is not None
    found, inner = [], next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    for ids, (types, images) in zip(rows.ids, rows.images, strict=True):
        inputs = {"input_ids": ids[None, : len(types)], "attention_mask": torch.ones_like(types)[None]}
        if images:
            inputs |= images[0](*images[1:]) | dict.fromkeys(interface.type_inputs(inner), types[None])
        given = {name: x.to(device, inner.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
        if isinstance(getattr(output := model(**given, use_cache=False), "aux_loss", None), Tensor):
            raise ShardwrightError("a check with images cannot have the routers' loss; turn off output_router_logits")
        found.append(output.logits[0])
    return torch.nn.utils.rnn.pad_sequence(found, batch_first=True)


@dataclass
class Outcome:
    """The results of one forward pass of the reference."""

    loss: Tensor
    token_losses: Tensor
    logits: Tensor  # of the real tokens, in the batch's order


def _rotary_by_row(lengths: list[int], forward: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Computes RoPE for each row at that row's own length.

    transformers would use the frequencies of the longest row, or of an earlier batch.
    """
    found = []
    for length in lengths:
        positions = position_ids[..., :1, :]
        forward(x, torch.zeros_like(positions), *args, **kwargs)
        found.append(forward(x, positions.clamp(max=max(length - 1, 0)), *args, **kwargs))
    return torch.cat(found) if isinstance(found[0], Tensor) else tuple(map(torch.cat, zip(*found, strict=True)))


def _with_padding_token(rows: Rows, config: Any, undo: ExitStack) -> Tensor:
    """A classifier finds a row's end by that token. One that has none is lent one that no row ends in."""
    if getattr(config, "pad_token_id", None) is None:
        ends = set(rows.ids.gather(1, rows.mask.sum(1, keepdim=True) - 1).flatten().tolist())
        undo.enter_context(replace_attributes(config, pad_token_id=min(set(range(len(ends) + 1)) - ends)))
    return rows.ids.masked_fill(rows.mask == 0, config.pad_token_id)


def run(model: Any, rows: Rows, device: torch.device, precise: bool = False, kernels: bool = False) -> Outcome:
    """Runs a plain model's forward pass, and returns its loss, per-token losses and logits.

    `precise` computes the softmax in float64, for the true values. In float32 it would lose the vocabulary's small
    terms in the same way in every run, so that error would not show up as noise.

    `kernels` allows those of packages such as fla. The reference has none, since they are among what is checked.
    """
    mask, ids = rows.mask.to(device), rows.ids
    with ExitStack() if kernels else internals.without_gpu_kernels() as stack:
        for module in () if rows.images else length_dependent(model):
            stack.enter_context(wrap_forward(module, partial(_rotary_by_row, rows.mask.sum(1).tolist())))
        if rows.is_classified:
            owner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
            ids = _with_padding_token(rows, owner.config.get_text_config(), stack)
        if rows.images:
            output = _row_by_row(model, rows, device)
        else:
            output = model(input_ids=ids.to(device), attention_mask=mask, use_cache=False)
    logits = output if isinstance(output, Tensor) else output.logits
    if rows.is_classified:
        scores, labels = logits.to(torch.float64 if precise else torch.float32), rows.labels.to(device)
        labels = labels.to(scores.dtype) if labels.is_floating_point() else labels
        pairs = zip(scores.split(1), labels.split(1), strict=True)
        each = torch.stack([owner.loss_function(pooled_logits=x, labels=y, config=owner.config) for x, y in pairs])
        return Outcome(each.mean(), each.detach().cpu(), logits.detach().cpu())
    targets = rows.labels[:, 1:].to(device)
    token_losses = cross_entropy(
        logits[:, :-1][targets != -100].to(torch.float64 if precise else torch.float32),
        targets[targets != -100],
        reduction="none",
    )
    loss = token_losses.sum() / max(1, len(token_losses))
    if isinstance(balance := getattr(output, "aux_loss", None), Tensor):
        owner = next(module for module in model.modules() if hasattr(module, "config"))
        loss = loss + owner.config.get_text_config().router_aux_loss_coef * balance
    return Outcome(loss, token_losses.detach().cpu(), logits.detach()[mask.bool()].cpu())


def size(x: Tensor) -> float:
    """Returns the Euclidean norm. The rows' norms are combined in float64, to keep its precision."""
    return float(torch.linalg.vector_norm(x.float(), dim=-1).cpu().double().square().sum().sqrt())


@dataclass
class Truth:
    """A tensor's reference value, and its noise: the distance by which rounding alone can move it."""

    value: Tensor
    noise: float

    @classmethod
    def of(cls, value: Tensor) -> "Truth":
        """Copies a value to the CPU in float32. Its noise starts at float32's own precision."""
        value = value.detach().to("cpu", torch.float32, copy=True)
        return cls(value, EPSILON * size(value))

    def widen(self, rough: Tensor) -> None:
        """Raises the noise to the distance from a rough run's value, if that is larger."""
        self.noise = max(self.noise, size(rough.detach().cpu().float() - self.value))


@dataclass
class Expected:
    """The reference values that a parallel run is compared with."""

    scalars: dict[str, Truth]
    logits: Truth | None
    tensors: dict[str, Truth]  # by parameter; one with no gradient is absent


def sgd_rates(model: Any, loss: Tensor) -> list[float]:
    """Returns decreasing SGD learning rates, to try until the loss falls at every step.

    The first would lower the loss by 5% in one step, to first order. It calls `loss.backward()`.
    """
    loss.backward()
    square = sum(size(p.grad) ** 2 for p in model.parameters() if p.grad is not None)
    return [0.05 * float(loss.detach()) / max(square, 1e-20) / 4**attempt for attempt in range(8)]


def descend(model: Any, backward: Callable[[], Tensor], rate: float) -> tuple[list[float], dict[str, Tensor]]:
    """Trains for LEARNING_STEPS steps of plain SGD, and returns the losses and the final weights.

    It updates float32 master weights, because bfloat16 would lose the small steps.
    """
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    masters, losses = {name: p.detach().float() for name, p in trained.items()}, []
    for _ in range(LEARNING_STEPS):
        model.zero_grad()
        losses.append(float(backward()))
        for name, parameter in trained.items():
            if parameter.grad is not None:
                parameter.detach().copy_(masters[name].sub_(parameter.grad.float(), alpha=rate))
    return losses, masters


def _rounded_by_onednn(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook that gives a linear layer's output the rounding error of oneDNN.

    It calls torch directly, so that a bug in our own matmuls cannot be mistaken for noise.
    """
    if not (args and matmul.suits(args[0], layer.weight)):
        return output
    with torch.no_grad():
        rounding = private.onednn_linear(args[0].contiguous(), layer.weight.contiguous(), layer.bias) - output
    return output + rounding


class Reference:
    """Computes reference values and their noise, from the plain model that `load(dtype)` returns."""

    def __init__(self, load: Callable[[torch.dtype], Any], dtype: torch.dtype, device: torch.device) -> None:
        self._load, self._dtype, self.device = load, dtype, device

    def models(self) -> Iterator[Any]:
        """Yields the float32 model, then the models for the rough runs. Each is freed before the next is loaded."""
        model = self._load(torch.float32)
        # Rounding can flip a ReLU or a router's choice. A larger perturbation, in both directions, flips it in one run.
        config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
        jumps = any(isinstance(m, torch.nn.ReLU) for m in model.modules()) or getattr(
            config, "num_experts_per_tok", None
        )
        yield model
        pushes: tuple[int, ...] = (32, -32) if jumps else (1,)
        if self._dtype != torch.float32:
            pushes = (0, 1, -1) if jumps else (0,)
        for push in pushes:
            del model
            model, generator = self._load(self._dtype), torch.Generator().manual_seed(0)
            for parameter in model.parameters():
                if push and parameter.is_floating_point():
                    signs = torch.randint(2, parameter.shape, generator=generator, dtype=torch.int8) * 2 - 1
                    parameter.data.add_(
                        parameter.data * signs.to(self.device), alpha=push * torch.finfo(self._dtype).eps
                    )
            for layer in model.modules():
                if type(layer) is torch.nn.Linear and "forward" not in vars(layer):
                    layer.register_forward_hook(_rounded_by_onednn, prepend=True)
            yield model

    def gradients(self, batches: dict[str, Batch]) -> dict[str, Expected]:
        """Returns each batch's reference loss, logits, gradients and gradient norm, with their noise."""
        expected: dict[str, Expected] = {}
        token_losses: dict[str, Tensor] = {}
        for model in self.models():
            for name, batch in batches.items():
                outcome = run(model, Rows.of(batch), self.device, precise=name not in expected)
                outcome.loss.backward()
                grads = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
                if name not in expected:
                    norm = torch.tensor(math.hypot(*map(size, grads.values())))
                    scalars = {"loss": Truth.of(outcome.loss), "gradient norm": Truth.of(norm)}
                    expected[name] = Expected(
                        scalars, Truth.of(outcome.logits), {key: Truth.of(g) for key, g in grads.items()}
                    )
                    token_losses[name] = outcome.token_losses
                else:
                    found = expected[name]
                    assert found.logits is not None
                    found.logits.widen(outcome.logits)
                    for key, truth in found.tensors.items():
                        truth.widen(grads.get(key, torch.zeros_like(truth.value)))
                    _widen_mean(found.scalars["loss"], outcome, token_losses[name])
                    # One number can agree by luck, so its noise is that of the values that it is made from.
                    norm_truth = found.scalars["gradient norm"]
                    norm_truth.noise = max(
                        norm_truth.noise, math.hypot(*(truth.noise for truth in found.tensors.values()))
                    )
                model.zero_grad()
                del grads, outcome
            del model
        return expected

    def learning(self, batch: Batch) -> tuple[float, Expected]:
        """Trains the reference with plain SGD, and returns the learning rate, and the losses and final weights.

        SGD's step is proportional to the gradient, so a gradient of the wrong scale shows in the weights.
        """
        rows, models = Rows.of(batch), self.models()
        model = next(models)
        start = {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters()}
        for rate in sgd_rates(model, run(model, rows, self.device).loss):
            outcomes, weights = self._descend(model, rows, rate, start, precise=True)
            if all(b.loss < a.loss for a, b in pairwise(outcomes)):
                break
        scalars = {f"loss at step {step}": Truth.of(outcome.loss) for step, outcome in enumerate(outcomes, 1)}
        expected = Expected(scalars, None, {name: Truth.of(weight) for name, weight in weights.items()})
        del model
        for model in models:
            # In bfloat16 the sum of the steps is kept in float32, as ours is.
            roughs, weights = self._descend(model, rows, rate, None if self._dtype == torch.float32 else start)
            for truth, rough, outcome in zip(scalars.values(), roughs, outcomes, strict=True):
                _widen_mean(truth, rough, outcome.token_losses)
            for name, weight in weights.items():
                expected.tensors[name].widen(weight)
            del model
        return rate, expected

    def _descend(
        self, model: Any, rows: Rows, rate: float, start: dict[str, Tensor] | None, precise: bool = False
    ) -> tuple[list[Outcome], dict[str, Tensor]]:
        parameters = dict(model.named_parameters())
        weights = {name: x.detach().to("cpu", copy=True) for name, x in (start or parameters).items()}
        outcomes = []
        for _ in range(LEARNING_STEPS):
            model.zero_grad()
            for name, parameter in parameters.items():
                parameter.detach().copy_(weights[name])
            outcome = run(model, rows, self.device, precise)
            outcome.loss.backward()
            outcomes.append(Outcome(outcome.loss.detach(), outcome.token_losses, torch.empty(0)))
            for name, parameter in parameters.items():
                if parameter.grad is not None:
                    weights[name].sub_(parameter.grad.cpu(), alpha=rate)
        return outcomes, weights


def _widen_mean(truth: Truth, rough: Outcome, token_losses: Tensor) -> None:
    """Raises a mean loss's noise to at least the mean error of its tokens' losses, which cannot cancel out."""
    truth.widen(rough.loss)
    truth.noise = max(truth.noise, float((rough.token_losses - token_losses).abs().mean().nan_to_num()))
