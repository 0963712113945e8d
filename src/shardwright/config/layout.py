"""The layout string: which axes split the work, and how many ways."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from shardwright.errors import ShardwrightError, counted

RANK_AXES = ("ddp", "fsdp", "ulysses", "ring", "tp", "tpsp", "odysseus", "pp")  # the rank count is their product
AXES = (*RANK_AXES, "ep")
TENSOR_AXES = ("tp", "tpsp", "odysseus")


@dataclass(frozen=True)
class Layout:
    """The degree of each parallel axis."""

    ddp: int = 1
    fsdp: int = 1
    ulysses: int = 1
    ring: int = 1
    tp: int = 1
    tpsp: int = 1
    odysseus: int = 1
    pp: int = 1
    ep: int = 1  # spreads the experts over this many of a stage's ranks

    def __post_init__(self) -> None:
        if len(used := [axis for axis in TENSOR_AXES if getattr(self, axis) > 1]) > 1:
            raise ShardwrightError(f"{' and '.join(used)} split the same weights; keep one of them")
        if (stage := self.ranks // self.pp) % self.ep:
            raise ShardwrightError(
                f"ep={self.ep} does not divide the {counted(stage, 'rank')} that the other axes give a stage; "
                f"use {replace(self, fsdp=self.fsdp * self.ep // math.gcd(stage, self.ep))}"
            )

    def __str__(self) -> str:
        return ",".join(f"{axis}={degree}" for axis, degree in asdict(self).items() if degree > 1) or "fsdp=1"

    @property
    def ranks(self) -> int:
        return math.prod(getattr(self, axis) for axis in RANK_AXES)

    @property
    def data(self) -> int:
        return self.ddp * self.fsdp

    @property
    def tensor(self) -> int:
        return self.tp * self.tpsp * self.odysseus

    @property
    def between_blocks(self) -> int:
        """How many ways the tensor axis splits the tokens outside attention and the MLP."""
        return self.tpsp * self.odysseus

    @property
    def sequence(self) -> int:
        return self.ring * self.ulysses

    @property
    def splits_sequence(self) -> bool:
        return self.sequence * self.between_blocks > 1

    @property
    def expert(self) -> int:
        """How many ranks the experts are spread over. Those of the tensor axis are always among them."""
        return math.lcm(self.ep, self.tensor)


def _read(text: str) -> tuple[dict[str, int], str | None, int | None]:
    """The degrees that are spelled out, the axis that takes the ranks left over, and `ep` (None for a whole stage)."""
    given: dict[str, int | None] = {}
    for item in str(text).lower().split(","):
        name, equals, value = (part.strip() for part in item.partition("="))
        axis = "fsdp" if name == "dp" else name
        if axis not in AXES:
            close = difflib.get_close_matches(name, AXES, 1)
            advice = f"did you mean {close[0]}?" if close else "write it like fsdp=2,ulysses=2."
            raise ShardwrightError(f"layout {text!r} has no axis {name!r}; {advice} The axes are {', '.join(AXES)}")
        if axis in given:
            raise ShardwrightError(f"layout {text!r} names {axis} twice; name it once")
        if equals and not (value.isascii() and value.isdigit() and len(value) < 8 and int(value) > 0):
            raise ShardwrightError(f"layout {text!r} gives {axis} the degree {value!r}; use a whole number, 1 or more")
        given[axis] = int(value) if equals else None
    ep = given.pop("ep", 1)
    given = given or {"fsdp": ep}
    bare = [axis for axis, degree in given.items() if degree is None]
    if len(bare) > 1:
        raise ShardwrightError(f"layout {text!r} leaves both {bare[0]} and {bare[1]} without a degree; only one may")
    return {axis: degree for axis, degree in given.items() if degree}, next(iter(bare), None), ep


def is_auto(text: object) -> bool:
    """Returns whether a layout leaves the choice to the planner."""
    return str(text).strip().lower() == "auto"


def ranks_asked(text: str) -> int | None:
    """Returns the rank count of a layout, or None if one of its axes takes the ranks that are left."""
    degrees, bare, ep = _read(text)
    return None if bare else Layout(**degrees, ep=ep or 1).ranks


def fewest_ranks(text: str) -> int:
    """Returns the smallest rank count that a layout can run on."""
    degrees, _, ep = _read(text)
    fixed = Layout(**degrees)
    return fixed.pp * math.lcm(fixed.ranks // fixed.pp, ep or 1)


def parse(text: str | Layout, ranks: int) -> Layout:
    """Resolves a layout for a job of so many ranks, or refuses it."""
    degrees, bare, ep = _read(str(text))
    layout = Layout(**degrees)
    if bare and ranks % layout.ranks == 0:
        layout = replace(layout, **{bare: ranks // layout.ranks})
    if layout.ranks != ranks:
        needs = f"a multiple of {layout.ranks}" if bare else layout.ranks
        raise ShardwrightError(
            f"layout {str(text)!r} needs {needs} ranks, and the job has {ranks}; "
            "change the layout, or the rank count (--ranks, or ranks= in launch)"
        )
    return replace(layout, ep=ep or ranks // layout.pp)


def every(ranks: int, most_axes: int = len(AXES), experts: int = 0) -> list[Layout]:
    """Lists all layouts of `ranks` ranks for a model with `experts` experts in a layer, the simplest first."""

    def spread(left: int, axes: tuple[str, ...]) -> Iterator[dict[str, int]]:
        if left == 1:
            yield {}
        for index, axis in enumerate(axes):
            rest = tuple(other for other in axes[index + 1 :] if not (axis in TENSOR_AXES and other in TENSOR_AXES))
            for degree in (degree for degree in range(2, left + 1) if left % degree == 0):
                yield from ({axis: degree} | others for others in spread(left // degree, rest))

    found = list(spread(ranks, RANK_AXES))
    for degrees in found[:]:
        layout = Layout(**degrees)
        stage, tensor = ranks // layout.pp, layout.tensor
        found += [degrees | {"ep": ep} for ep in range(2 * tensor, min(stage, experts) + 1, tensor) if stage % ep == 0]
    return [Layout(**degrees) for degrees in sorted(found, key=len) if len(degrees) <= most_axes]
