"""What a check found."""

from dataclasses import dataclass, field

# An error may be this many times the reference's own rounding noise. A sound run is near 1.
LIMIT = {"float32": 10.0, "bfloat16": 4.0}


@dataclass
class Comparison:
    """How far one value is from the reference's."""

    batch: str
    what: str  # "loss", "logits", "gradient norm", or a parameter's name
    error: float  # relative to the reference's size
    multiple: float  # of the noise
    passed: bool
    ranks: list[int] = field(default_factory=list)  # where it fails
    ratio: float | None = None  # ours over the reference, where that is one factor
    note: str = ""


@dataclass
class Departure:
    """The first place that is wrong."""

    module: str
    direction: str  # "forward" or "backward"
    what: str
    rank: int
    ranks: list[int]
    ratio: float | None = None

    def __str__(self) -> str:
        ranks = f"rank{'s' if len(self.ranks) > 1 else ''} {', '.join(map(str, self.ranks))}"
        digits = 4 if abs((self.ratio or 0) - 1) > 1e-3 else 8
        factor = "" if self.ratio is None else f", by a constant factor of {self.ratio:.{digits}g}"
        return (
            f"going {self.direction}, the first module that differs is {self.module} ({self.what}) on {ranks}{factor}"
        )


@dataclass
class Timing:
    """Of the slowest rank in each iteration."""

    median_seconds: float
    min_seconds: float
    max_seconds: float
    tokens_per_second: float
    peak_memory_bytes: list[int]  # by rank
    bytes_sent: dict[str, int]  # in one iteration, by kind of collective, on the rank that sends most


@dataclass
class Result:
    """The outcome of one layout in one mode."""

    layout: str
    mode: str
    passed: bool = True
    refused: str | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    departure: Departure | None = None
    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    forward: Timing | None = None
    forward_backward: Timing | None = None
    variant: str = ""  # in the self-test, the type or the options that set this row apart

    def require_falling(self, losses: list[float]) -> None:
        self.losses = losses
        if not losses[-1] < losses[0]:
            self.comparisons.append(Comparison("learning", "the loss", 0.0, 0.0, False, [0], note="it does not fall"))
            self.passed = False


@dataclass
class Report:
    """What `check` prints with `--json`, and `sw.check` returns. It is true if all results passed."""

    passed: bool
    results: list[Result]
    model: str
    dtype: str
    length: int
    limit: float
    notes: list[str]
    machine: dict[str, str]
    kernels: list[str] = field(default_factory=list)  # what each kind of attention ran on, and what else was fused

    def __bool__(self) -> bool:
        return self.passed
