"""A model's head: the layer that turns hidden states into its output.

A kind of head says how it is found, what the tensor axis splits of it, what the probes expect of it, and its loss.
To add a kind, subclass `Head` and list the class in `HEADS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from shardwright.errors import ShardwrightError
from shardwright.families import classifier
from shardwright.families.context import current
from shardwright.families.hooks import EarlyExit, Substitute, swapped
from shardwright.families.peft import plain
from shardwright.kernels import loss, matmul
from shardwright.kernels.attention.tiled import wide
from shardwright.kernels.criteria import Criterion, Labels, LogitTransform, kl_divergence
from shardwright.kernels.loss import Weights
from shardwright.runtime import private
from shardwright.runtime.comm import collectives, mappings
from shardwright.runtime.comm.collectives import ALONE, Group
from shardwright.runtime.partition import chunk

if TYPE_CHECKING:
    from shardwright.families.spec import ModelSpec


class Head(ABC):
    """The head of one model, as one rank of the tensor axis `group` holds it."""

    outputs: int  # of the whole head
    own: range  # the outputs that this rank computes
    pools = False  # it gives each document one output, and not each token

    def __init__(self, spec: "ModelSpec", group: Group = ALONE) -> None:
        self.spec, self.group = spec, group

    @staticmethod
    @abstractmethod
    def find(model: Any) -> nn.Module | None:
        """Returns the model's head, if it is of this kind."""

    @staticmethod
    @abstractmethod
    def split_layers(spec: "ModelSpec") -> dict[str, nn.Module]:
        """Returns its linear layers whose outputs the tensor axis splits as it splits the embedding's rows, by name."""

    @property
    def vocabulary(self) -> int:
        """How many tokens the probes may use."""
        return len(self.spec.embedding.weight)

    def own_forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Runs the model's whole forward. Returns every token's logits (B, L, outputs), and the model's output."""
        output = self.spec.model(**inputs, use_cache=False, return_dict=True)
        return output.logits, output

    @abstractmethod
    def probe_labels(self, ids: Tensor) -> Tensor:
        """Returns the `labels` that the probes give the model with these tokens (B, L)."""

    @abstractmethod
    def probe_losses(self, logits: Tensor, labels: Tensor) -> list[Tensor]:
        """Returns the values that the model's own loss may have, if ours is to be exact."""

    @abstractmethod
    def input_of(self, **inputs: Any) -> Tensor:
        """Runs the model's own forward up to the head, and returns the head's input (B, L, C)."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Returns this rank's part of the model's logits for hidden states (..., C)."""

    @abstractmethod
    def gathered(self, logits: Tensor) -> Tensor:
        """Returns whole logits from each rank's part, without gradients."""

    @abstractmethod
    def compare(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Of a whole head's outputs for two hidden states (T, C): KL(first || second), and 1 if the tops agree."""

    @abstractmethod
    def label_scores(
        self, hidden: Tensor, labels: Tensor, weights: Weights | None = None, temperature: float = 1.0
    ) -> Tensor:
        """Returns each label's log-likelihood given hidden states (T, C), or with `weights` the sum of their losses."""


class VocabularyHead(Head):
    """A language model's head. The tensor axis splits it by vocabulary, and its loss is chunked."""

    def __init__(self, spec: "ModelSpec", group: Group = ALONE) -> None:
        super().__init__(spec, group)
        self.outputs = plain(spec.head).out_features
        self.own, self.trunk = chunk(self.outputs, group.size, group.index), Trunk(spec, self.outputs)

    @staticmethod
    def find(model: Any) -> nn.Module | None:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        return head if head is not None and model.can_generate() else None

    @staticmethod
    def split_layers(spec: "ModelSpec") -> dict[str, nn.Module]:
        return {spec.head_name: spec.head}

    @property
    def vocabulary(self) -> int:
        return min(self.outputs, super().vocabulary)

    def probe_labels(self, ids: Tensor) -> Tensor:
        return ids

    def probe_losses(self, logits: Tensor, labels: Tensor) -> list[Tensor]:
        # BART's kin expect labels that are already shifted. The loss is the same one.
        pairs = (logits[:, :-1], labels[:, 1:]), (logits, labels)
        return [cross_entropy(x.flatten(0, 1), y.flatten()) for x, y in pairs]

    def input_of(self, **inputs: Any) -> Tensor:
        return self.trunk(**inputs)

    @property
    def transform(self) -> LogitTransform:
        """What the model does to its head's output. It is known after the first forward."""
        assert self.trunk.transform is not None
        return self.trunk.transform

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform(self.spec.head(hidden.to(self.spec.head.weight.dtype)))

    def gathered(self, logits: Tensor) -> Tensor:
        if self.group.size == 1:
            return logits
        widest = len(chunk(self.outputs, self.group.size, 0))
        parts = collectives.all_gather(pad(logits, (0, widest - logits.shape[-1])), self.group)
        return parts.movedim(0, -2).flatten(-2)[..., : self.outputs]

    def label_scores(
        self, hidden: Tensor, labels: Tensor, weights: Weights | None = None, temperature: float = 1.0
    ) -> Tensor:
        return self.score(hidden, Labels(labels, self.group, self.own), weights, temperature)

    def compare(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        layer = self.spec.head
        p, q = (self.transform(layer(x.to(layer.weight.dtype)).float()) for x in (first, second))
        same = (p.argmax(1) == q.argmax(1)).float()
        return kl_divergence(p, q), same

    def chunks(self, hidden: Tensor, buffers: int) -> list[slice]:
        """Cuts hidden states (T, C) into chunks of tokens, for work that needs so many buffers of logits."""
        return loss.chunks(len(hidden), buffers * -(-self.outputs // self.group.size), hidden.device)

    def score(
        self, hidden: Tensor, criterion: Criterion, weights: Weights | None = None, temperature: float = 1.0
    ) -> Tensor:
        """Returns each token's score under a criterion, or with `weights` the sum of their losses."""
        layer, chunks = self.spec.head, self.chunks(hidden, criterion.buffers)
        scorer = loss.Scorer(criterion, self.transform.at(temperature), chunks)
        hidden = mappings.copy_to_tensor_parallel(hidden.to(layer.weight.dtype), self.group)
        if _is_plain(layer):
            return scorer.of_linear(hidden, layer.weight, layer.bias, weights)
        project = self.projection()
        return scorer.of_function(hidden, lambda rows: scorer.transform.widened(project(rows)), weights)

    def projection(self) -> Callable[[Tensor], Tensor]:
        """Returns a function from (T, C) to the head's output (T, V'), which keeps the weights that it has now."""
        layer = self.spec.head
        slots = {(module, name): p for module in layer.modules() for name, p in module.named_parameters(recurse=False)}

        def project(rows: Tensor) -> Tensor:
            with swapped(slots):
                rows = rows.to(layer.weight.dtype)
                is_direct = _is_plain(layer) and not torch.is_grad_enabled()
                return matmul.linear(rows, layer.weight, layer.bias) if is_direct else layer(rows)

        return project


class ScoreHead(Head):
    """A sequence classifier's head. It is small, so each rank of the tensor axis has all of it."""

    pools = True

    def __init__(self, spec: "ModelSpec", group: Group = ALONE) -> None:
        super().__init__(spec, group)
        self.outputs = spec.model.config.num_labels
        self.own = range(self.outputs)

    @staticmethod
    def find(model: Any) -> nn.Module | None:
        return classifier.score_layer(model)

    @staticmethod
    def split_layers(spec: "ModelSpec") -> dict[str, nn.Module]:
        return {}

    def own_forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        every = list[Tensor]()
        with self.spec.head.register_forward_hook(lambda _, __, logits: every.append(logits)):
            output = super().own_forward(**inputs)[1]
        return every[0], output

    def probe_labels(self, ids: Tensor) -> Tensor:
        return classifier.made_up_labels(len(ids), self.spec.model.config)

    def probe_losses(self, logits: Tensor, labels: Tensor) -> list[Tensor]:
        return [classifier.losses(logits[:, -1], labels, classifier.problem_of(self.spec.model.config, True)).mean()]

    def input_of(self, **inputs: Any) -> Tensor:
        if private.has_forward_hooks(self.spec.model):
            raise ShardwrightError(f"a hook on the model's output would never run; put it on {self.spec.head_name}")

        def take(hidden: Tensor) -> Tensor:
            taken.append(hidden)
            raise EarlyExit

        taken = list[Tensor]()
        _up_to_head(self.spec, inputs, take, taken)
        return taken[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.spec.head(hidden.to(self.spec.head.weight.dtype))

    def gathered(self, logits: Tensor) -> Tensor:
        return logits

    def compare(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        p, q, config = self.logits(first).float(), self.logits(second).float(), self.spec.model.config
        is_choice = classifier.problem_of(config, True) == classifier.ONE_LABEL
        same = p.argmax(1) == q.argmax(1) if is_choice else ((p > 0) == (q > 0)).all(1)
        return classifier.divergences(p, q, config), same.float()

    def label_scores(
        self, hidden: Tensor, labels: Tensor, weights: Weights | None = None, temperature: float = 1.0
    ) -> Tensor:
        """Returns the scores (T, outputs) of the documents that these tokens stand for, or their weighted sum."""
        scores = self.logits(hidden).to(wide(hidden.dtype))
        assert not callable(weights)
        return scores if weights is None else (scores * weights).sum()


HEADS: tuple[type[Head], ...] = (ScoreHead, VocabularyHead)


def _up_to_head(spec: "ModelSpec", inputs: dict[str, Any], take: Callable[..., Tensor], taken: list[Tensor]) -> Any:
    """Runs the model with `take` as its head, which adds its input to `taken`. Returns the logits, if it gets there."""
    head, logits = spec.head, None
    if getattr(spec.config, "output_router_logits", False):
        inputs["output_router_logits"] = False  # its own router loss would be of this rank's tokens alone
    if current().row is not None:
        current().inputs = inputs
    spec.model.set_submodule(spec.head_name, Substitute(head, take))
    try:
        logits = spec.model(**inputs, use_cache=False, return_dict=True).logits
    except EarlyExit:
        if not taken:  # a pipeline stage has ended
            raise
    finally:
        spec.model.set_submodule(spec.head_name, head)
    if len(taken) != 1:
        raise ShardwrightError(f"{spec.family} does not call its head exactly once, so we cannot compute its loss")
    return logits


def _is_plain(layer: nn.Module) -> bool:
    """A head with a hook or an adapter must be called."""
    return type(layer) is nn.Linear and not private.has_hooks(layer) and "forward" not in vars(layer)


class Trunk:
    """Runs a language model's own forward up to its head, and learns what it does to the logits afterwards."""

    def __init__(self, spec: "ModelSpec", vocabulary: int) -> None:
        self._spec, self._vocabulary = spec, vocabulary
        self.transform: LogitTransform | None = None  # known after the first run
        self._was_hooked = False

    def __call__(self, **inputs: Any) -> Tensor:
        spec = self._spec
        # A hook on the model's output may change the logits, and may come and go.
        hooked, was_hooked = private.has_forward_hooks(spec.model), self._was_hooked
        fits, taken = self.transform is None or hooked or was_hooked, list[Tensor]()

        def take(hidden: Tensor) -> Tensor:
            """Answers with known logits from the host, which cost the device nothing."""
            taken.append(hidden)
            if not fits and current().past is not None:  # a decoding step is too short for even that
                raise EarlyExit
            return self._known().view(1, 1, -1)

        logits = _up_to_head(spec, inputs, take, taken)
        if fits:
            self.transform = _fit(self._known(), logits.detach().cpu().double().flatten(), spec.family, hooked)
            self._was_hooked = hooked
        return taken[0]

    def _known(self) -> Tensor:
        known = torch.linspace(-60, 60, self._vocabulary, dtype=torch.float64, device="cpu")
        known[:2] = torch.tensor([2.0**-20, 2.0**40], device="cpu")
        return known


def _fit(x: Tensor, y: Tensor, family: str, hooked: bool) -> LogitTransform:
    """The tiny first value shows the scale and the huge second one the cap. All the others test the fit."""
    if x.shape == y.shape:
        scale = float(y[0] / x[0])
        transform = LogitTransform(scale, float(y[1]) if y[1] < scale * x[1] / 2 else None)
        if torch.allclose(transform(x), y, rtol=1e-5, atol=1e-9):
            return transform
    if hooked:
        raise ShardwrightError(
            "a hook on the model changes its logits, which never exist whole; put it on the head, with "
            "model.get_output_embeddings().register_forward_hook"
        )
    raise ShardwrightError(
        f"{family} changes its logits by more than a scale and a soft cap, so a chunked loss would not be exact"
    )
