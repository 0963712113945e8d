"""What `train` minimises, and the figures that it reports. Preferences are in their own module."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from shardwright.config.train import Settings
from shardwright.data import corpus
from shardwright.data.corpus import Corpus
from shardwright.families import peft
from shardwright.families.experts import Experts
from shardwright.families.spec import ModelSpec
from shardwright.models import control_tokens, loading, packing
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.options import Options
from shardwright.parallel.state import ParallelState, state_of
from shardwright.step import distillation, scoring, training

Figures = dict[str, float]


@dataclass(frozen=True)
class Totals:
    """For each figure, a sum and the count that it is to be divided by."""

    parts: dict[str, tuple[float, int]] = field(default_factory=dict)

    def __add__(self, more: "Totals") -> "Totals":
        both = {
            name: (self.parts.get(name, (0.0, 0)), more.parts.get(name, (0.0, 0))) for name in self.parts | more.parts
        }
        return Totals({name: (a[0] + b[0], a[1] + b[1]) for name, (a, b) in both.items()})


class Supervised:
    """The cross-entropy of the labels."""

    has_dropout = True

    def __init__(self, state: ParallelState, settings: Settings) -> None:
        self.state, self.settings = state, settings

    def step(self, data: Corpus, indices: Sequence[int], batch: dict[str, Tensor]) -> tuple[Tensor, Figures]:
        """Adds the gradient of the batch of these sequences. Returns its loss, and other figures."""
        return training.forward_backward(self.state, batch, self.settings.micro_batch_size), {}

    def totals(self, data: Corpus, indices: Sequence[int]) -> dict[str, tuple[float, int]]:
        """For each figure, a sum and the count that it is to be divided by. One is the loss."""
        return {"loss": scoring.summed_loss(self.state, corpus.batch_of(data, indices), self.settings.micro_batch_size)}

    def batches(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        size = self.settings.batch_size or 1
        return (indices[at : at + size] for at in range(0, len(indices), size))

    def summed(self, data: Corpus, indices: Sequence[int]) -> Totals:
        """Scores any number of sequences, without gradients or dropout."""
        model = self.state.spec.model.eval()
        found = sum((Totals(self.totals(data, some)) for some in self.batches(indices)), Totals())
        model.train(self.has_dropout)
        return found

    def means(self, totals: Totals) -> Figures:
        return {name: total / max(1, count) for name, (total, count) in totals.parts.items()}


class Distilling(Supervised):
    """KL(teacher || model) at the labelled tokens."""

    def __init__(self, state: ParallelState, settings: Settings, teacher: ParallelState) -> None:
        super().__init__(state, settings)
        self._objective = distillation.Distillation(state, teacher)

    def step(self, data: Corpus, indices: Sequence[int], batch: dict[str, Tensor]) -> tuple[Tensor, Figures]:
        size = self.settings.micro_batch_size
        return training.forward_backward(self.state, batch, size, objective=self._objective), {}

    def totals(self, data: Corpus, indices: Sequence[int]) -> dict[str, tuple[float, int]]:
        batch = corpus.batch_of(data, indices)
        kl, entropy, count = self._objective.sums(self.state, batch, self.settings.micro_batch_size)
        return {"loss": (kl, count), "cross_entropy": (entropy, count)}


def read_teacher(name: str, student: Blueprint, trust_remote_code: bool, data: Corpus) -> Blueprint:
    """Reads the teacher's config, and refuses what that and the tokenizers already show."""
    teacher = Blueprint.read(name, None, trust_remote_code)
    distillation.verify_vocabulary(teacher.vocabulary, student.vocabulary)
    teacher.length(data.length)
    ours, theirs = (one.tokenizer_if_any() for one in (student, teacher))
    control_tokens.verify_same_meaning(ours, theirs, corpus.tokens_used(data), "the teacher")
    return teacher


def load_teacher(teacher: Blueprint, student: Options, settings: Settings) -> ParallelState:
    has_experts = Experts.all_of(ModelSpec.of(teacher.build(student.dtype)))
    layout = student.layout if has_experts else replace(student.layout, ep=1)
    # Packed weights are small, so each rank keeps its own in host memory.
    stays_packed = settings.teacher_packed and settings.teacher_offload == "cpu"
    offload = None if stays_packed else settings.teacher_offload
    options = loading.options(str(layout), student.dtype, offload=offload, cpu_offload=stays_packed)
    packed = packing.EITHER if settings.teacher_packed else None
    return state_of(peft.unwrapped(loading.load(teacher, options, trainable=False, packed=packed)))
