"""What the planner is asked, what it may choose, and its report. It imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Choice:
    """All but the layout."""

    zero: int
    grad_checkpoint: bool
    keep_attention: bool
    activation_offload: str | None
    cpu_offload: bool
    micro_batch_size: int


@dataclass(frozen=True)
class Job:
    ranks: int
    length: int
    batch_size: int
    dtype: str
    frozen: bool = False  # nothing is trained
    fixed: dict[str, Any] = field(default_factory=dict)  # fields of a Choice that the user has set


@dataclass(frozen=True)
class Candidate(Choice):
    """Every figure is a prediction, for the rank that needs most."""

    layout: str
    fits: bool
    peak_memory_bytes: int
    memory: dict[str, int]  # at that peak, by kind
    host_memory_bytes: int
    bytes_sent: int  # in a step
    seconds_per_step: float
    tokens_per_second: float  # of all ranks
    confirmed: bool  # memory and bytes are from the real step, run on tensors without data
    command: str


@dataclass(frozen=True)
class Report:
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
    predicted: bool = True
    parameters: int = 0  # as transformers counts them, with any towers
    trained_parameters: int = 0
