"""Joins the objective that `train` minimises, which is one of `step`'s, to the run's data and its teacher."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from shardwright.config.train import TrainOptions
from shardwright.data import corpus
from shardwright.data.corpus import Corpus
from shardwright.data.questions import Questions
from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.jobs import held_out
from shardwright.jobs.answering.episodes import Episode
from shardwright.jobs.train import feed
from shardwright.jobs.train.feed import Fed
from shardwright.models import control_tokens, loading, quantized
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.options import Options
from shardwright.parallel.state import ParallelState, state_of
from shardwright.step import distillation, training
from shardwright.step.objectives import CrossEntropy, Objective, Totals

Figures = dict[str, float]


@dataclass
class Task:
    """Applies a run's objective to its data: a step on some sequences, or the figures of any number of them."""

    state: ParallelState
    settings: TrainOptions
    objective_for: Callable[[Corpus, Sequence[int]], Objective] = lambda data, indices: CrossEntropy()

    def batches(
        self, data: Corpus, order: corpus.Order, parts: Iterator[range], out: Path | None
    ) -> Generator[Fed, None, None]:
        """Yields the batches of these steps' positions, in a run whose folder is `out`."""
        return feed.batches(self.state, data, order, parts)

    def updates(self, data: Corpus, fed: Fed) -> Iterator[tuple[Tensor, Figures]]:
        """Adds the gradient of each of a batch's updates, and yields its loss and the objective's other figures."""
        objective = self.objective_for(data, fed.indices)
        loss = training.forward_backward(self.state, fed.batch, self.settings.micro_batch_size, objective=objective)
        yield loss, objective.figures().means()

    def summed(self, data: Corpus, indices: Sequence[int]) -> Totals:
        """Scores any number of sequences, without gradients or dropout."""
        model, size, found = self.state.spec.model, self.settings.micro_batch_size, Totals()
        was_training = model.training
        model.eval()
        for some in held_out.batches(indices, self.settings.batch_size):
            found += self.objective_for(data, some).evaluate(self.state, corpus.batch_of(data, some), size)
        model.train(was_training)
        return found

    def answered(self, data: Corpus) -> list[Episode] | None:
        """Returns an answer to each of a set's prompts, if `summed` has just sampled them."""
        return None


def distilling(state: ParallelState, settings: TrainOptions, teacher: Blueprint) -> Task:
    """Loads the teacher, and returns the task of minimising KL(teacher || model)."""
    objective = distillation.Distillation(state, load_teacher(teacher, state.options, settings), may_be_padded=True)
    return Task(state, settings, lambda data, indices: objective)


def read_teacher(name: str, student: Blueprint, trust_remote_code: bool, data: Corpus, has_images: bool) -> Blueprint:
    """Reads the teacher's config, and refuses what that and the tokenizers already show."""
    teacher = Blueprint.read(name, None, trust_remote_code)
    teacher.verify_language_model("--teacher")
    teacher.length(data.length)
    ours, theirs = (one.tokenizer_if_any() for one in (student, teacher))
    if ours is None or theirs is None or len(ours) > min(teacher.vocabulary, student.vocabulary):
        distillation.verify_vocabulary(teacher.vocabulary, student.vocabulary)  # otherwise the rest is padding
    used = (
        {int(x) for row in data.rows for x in np.unique(row.ids)}
        if isinstance(data, Questions)
        else corpus.tokens_used(data)
    )
    control_tokens.verify_same_meaning(ours, theirs, used, "the teacher")
    if has_images and _image_settings(teacher) != _image_settings(student):
        raise ShardwrightError(
            f"{name} prepares images otherwise than {student.name}, whose pixels it would get; use a teacher with the "
            "same preprocessor_config.json"
        )
    return teacher


def _image_settings(model: Blueprint) -> object:
    images = model.reading(None, True).images
    return images and images.processor.image_processor.to_dict()


def load_teacher(teacher: Blueprint, student: Options, settings: TrainOptions) -> ParallelState:
    """Loads the teacher frozen, under the student's layout."""
    layout = loading.layout_beside(teacher, student)
    # Packed weights are small, so each rank keeps its own in host memory.
    stays_packed = settings.teacher_packed and settings.teacher_offload == "cpu"
    offload = None if stays_packed else settings.teacher_offload
    options = loading.options(layout, student.dtype, offload=offload, cpu_offload=stays_packed)
    packed = quantized.EITHER if settings.teacher_packed else None
    return state_of(peft.unwrapped(loading.load(teacher, options, trainable=False, packed=packed)))
