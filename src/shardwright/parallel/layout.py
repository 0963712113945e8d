"""The layout string: which axes split the work, and how many ways."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from shardwright.errors import ShardwrightError

AXES = ("ddp", "fsdp", "ulysses", "ring", "tp", "tpsp", "odysseus", "pp")
TENSOR_AXES = ("tp", "tpsp", "odysseus")


@dataclass(frozen=True)
class Layout:
    ddp: int = 1
    fsdp: int = 1
    ulysses: int = 1
    ring: int = 1
    tp: int = 1
    tpsp: int = 1
    odysseus: int = 1
    pp: int = 1

    def __post_init__(self) -> None:
        if len(used := [axis for axis in TENSOR_AXES if getattr(self, axis) > 1]) > 1:
            raise ShardwrightError(f"{' and '.join(used)} split the same weights; keep one of them")

    def __str__(self) -> str:
        return ",".join(f"{axis}={degree}" for axis, degree in asdict(self).items() if degree > 1) or "fsdp=1"

    @property
    def ranks(self) -> int:
        return math.prod(asdict(self).values())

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


def _read(text: str) -> tuple[dict[str, int], str | None]:
    """The degrees that are spelled out, and the axis that takes the ranks left over."""
    degrees: dict[str, int] = {}
    bare = None
    for item in str(text).lower().split(","):
        name, equals, value = (part.strip() for part in item.partition("="))
        axis = "fsdp" if name == "dp" else name
        if axis not in AXES:
            close = difflib.get_close_matches(name, AXES, 1)
            advice = f"did you mean {close[0]}?" if close else "write it like fsdp=2,ulysses=2."
            raise ShardwrightError(f"layout {text!r} has no axis {name!r}; {advice} The axes are {', '.join(AXES)}")
        if axis in degrees or axis == bare:
            raise ShardwrightError(f"layout {text!r} names {axis} twice; name it once")
        if not equals:
            if bare:
                raise ShardwrightError(f"layout {text!r} leaves both {bare} and {axis} without a degree; only one may")
            bare = axis
        elif value.isascii() and value.isdigit() and len(value) < 8 and int(value) > 0:
            degrees[axis] = int(value)
        else:
            raise ShardwrightError(f"layout {text!r} gives {axis} the degree {value!r}; use a whole number, 1 or more")
    return degrees, bare


def is_auto(text: object) -> bool:
    return str(text).strip().lower() == "auto"


def ranks_asked(text: str) -> int | None:
    """The rank count of a layout that fixes it."""
    degrees, bare = _read(text)
    return None if bare else Layout(**degrees).ranks


def fewest_ranks(text: str) -> int:
    return Layout(**_read(text)[0]).ranks


def parse(text: str | Layout, ranks: int) -> Layout:
    degrees, bare = _read(str(text))
    product = math.prod(degrees.values())
    if bare and ranks % product == 0:
        return Layout(**degrees, **{bare: ranks // product})
    layout = Layout(**degrees)
    if product != ranks:
        needs = f"a multiple of {product}" if bare else product
        raise ShardwrightError(
            f"layout {str(text)!r} needs {needs} ranks, and the job has {ranks}; "
            "change the layout, or the rank count (--ranks, or ranks= in launch)"
        )
    return layout


def every(ranks: int, most_axes: int = len(AXES)) -> list[Layout]:
    """All the layouts of this many ranks, those with fewer axes first."""

    def spread(left: int, axes: tuple[str, ...]) -> Iterator[dict[str, int]]:
        if left == 1:
            yield {}
        for index, axis in enumerate(axes):
            rest = tuple(other for other in axes[index + 1 :] if not (axis in TENSOR_AXES and other in TENSOR_AXES))
            for degree in (degree for degree in range(2, left + 1) if left % degree == 0):
                yield from ({axis: degree} | others for others in spread(left // degree, rest))

    return [Layout(**degrees) for degrees in sorted(spread(ranks, AXES), key=len) if len(degrees) <= most_axes]
