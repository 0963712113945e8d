"""What the planner is asked, what it may choose, and its report. It imports nothing heavy."""

from dataclasses import dataclass, field, fields
from typing import Any

from shardwright.config.shared import MemoryOptions


class Choice(MemoryOptions):
    """What the planner chooses besides the layout: the ZeRO stage, checkpointing, offload and micro-batch size."""

    zero: int = 3
    micro_batch_size: int


CHOSEN = [one.name for one in fields(Choice)]


@dataclass(frozen=True)
class Job:
    """The training step that is planned for."""

    ranks: int
    length: int
    batch_size: int
    dtype: str
    frozen: bool = False  # nothing is trained
    fixed: dict[str, Any] = field(default_factory=dict)  # fields of a Choice that the user has set


class Candidate(Choice):
    """A layout with its choices. Every figure is a prediction, for the rank that needs most."""

    layout: str
    fits: bool
    peak_memory_bytes: int
    memory: dict[str, int]  # at that peak, by kind
    host_memory_bytes: int
    bytes_sent: int  # in a step
    seconds_per_step: float
    tokens_per_second: float  # of all ranks
    confirmed: bool  # memory and bytes are from a dry run: the real step, on meta tensors
    command: str
    # With --generations: a rank's KV cache for all its answers at once, and its memory while it samples with that.
    cache_bytes: int = 0
    sampling_memory_bytes: int = 0


@dataclass(frozen=True)
class Report:
    """The candidates, best first, and what they were planned for."""

    candidates: list[Candidate]
    model: str
    hardware: str
    ranks: int
    memory_bytes: int
    length: int
    batch_size: int
    dtype: str
    longest_length: int | None  # that would fit, if nothing does
    fewest_ranks: int | None
    notes: list[str]
    parameters: int = 0  # as transformers counts them, with any towers
    trained_parameters: int = 0
