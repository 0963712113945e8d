"""A sharding map, and its JSON file."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from os import PathLike
from typing import Any

import numpy as np
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardwright.errors import ShardwrightError
from shardwright.runtime import documents, durable, paths

VERSION = 1
SECTIONS = ("parameters", "inputs", "outputs")
Placements = tuple[Placement, ...]


def grid_of(mesh: Any) -> np.ndarray:
    """Returns a mesh as an array of ranks.

    It may be given as a shape, such as (2, 2) or "2x2", as nested lists of ranks, or as a DeviceMesh.
    """
    try:
        given = mesh.mesh.tolist() if hasattr(mesh, "get_coordinate") else mesh
        if isinstance(given, str):
            given = json.loads(given if "[" in given else f"[{given.lower().strip('() ').replace('x', ',')}]")
        grid = np.atleast_1d(given)
        if grid.dtype.kind != "i":
            raise ValueError
        if grid.ndim == 1 and grid.min() > 0 and grid.astype(float).prod() <= 1 << 20:
            return np.arange(grid.prod()).reshape(grid)
        if sorted(grid.flat) == list(range(grid.size)):
            return grid
    except (ValueError, TypeError, RecursionError):
        pass
    raise ShardwrightError(f"the mesh is {mesh!r}; give a shape such as 2x2, or each rank once, as in [[0,1],[2,3]]")


def _placement(given: Any, entry: str) -> Placement:
    if type(given) in (Replicate, Shard) or given == Partial():
        return given
    text = re.sub(r"\s", "", given).lower() if isinstance(given, str) else ""
    if found := re.fullmatch(r"s(?:hard)?\((?:dim=)?(-?\d{1,2})\)", text):
        return Shard(int(found[1]))
    if found := re.fullmatch(r"(r|replicate|p|partial)(\(\))?", text):
        return Replicate() if found[1][0] == "r" else Partial()
    raise ShardwrightError(f"the map gives {entry} the placement {given!r}; use Replicate, Shard(DIM) or Partial")


def _section(given: Any, name: str) -> dict[str, Placements]:
    if not isinstance(given, Mapping):
        raise ShardwrightError(f"the map's {name} must be names, each with a list of placements")
    return {
        str(entry): tuple(_placement(one, entry) for one in (value if isinstance(value, list | tuple) else [value]))
        for entry, value in given.items()
    }


def _text(placement: Placement) -> str:
    return f"Shard({placement.dim})" if isinstance(placement, Shard) else type(placement).__name__


@dataclass
class ShardingMap:
    """Says how to shard a module: for each name or pattern, one DTensor placement for each axis of a mesh.

    A parameter that is not named is replicated. In `inputs` and `outputs`, a module's name stands for its first tensor,
    and `module:1` or `module:keyword` for another.
    """

    parameters: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    mesh: Any = None  # the one that it was made for
    prediction: dict[str, Any] = field(default_factory=dict)  # by `autoshard`

    def __post_init__(self) -> None:
        for name in SECTIONS:
            setattr(self, name, _section(getattr(self, name), name))

    @classmethod
    def load(cls, source: "str | PathLike[str] | Mapping[str, Any] | ShardingMap") -> "ShardingMap":
        """Reads a map from a file, from that file's content as a dict, or from a dict of parameters' placements."""
        if isinstance(source, ShardingMap):
            return source
        if isinstance(source, str | PathLike):
            content = documents.read(paths.given(source))
            try:
                return cls.load(content if isinstance(content, dict) else [])  # type: ignore[arg-type]
            except ShardwrightError as error:
                raise ShardwrightError(f"{source}: {error}") from None
        if not isinstance(source, Mapping):
            raise ShardwrightError('a sharding map looks like {"parameters": {"layers.*.up.weight": ["Shard(0)"]}}')
        if not {"version", *SECTIONS} & set(source):
            return cls(dict(source))
        if str(source.get("version", VERSION)) != str(VERSION):
            raise ShardwrightError(
                f"the map has version {source['version']!r}, and we read {VERSION}; upgrade shardwright"
            )
        if unknown := set(source) - {"version", "mesh", "prediction", *SECTIONS}:
            raise ShardwrightError(f"the map has the unknown key {unknown.pop()!r}; use {', '.join(SECTIONS)}")
        return cls(**{key: value for key, value in source.items() if key != "version"})

    @classmethod
    def from_tp_plan(cls, model: Any, axis: int = -1, axes: int = 1) -> "ShardingMap":
        """Converts a transformers config's tensor-parallel plan, `base_model_tp_plan`, into a map.

        The mesh has `axes` axes. The plan applies along `axis`, and the others replicate.
        """
        plan = getattr(model.config.get_text_config(), "base_model_tp_plan", None)
        if not plan:
            raise ShardwrightError(
                f"{model.config.model_type} has no base_model_tp_plan; write a map, or use autoshard"
            )
        decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
        names, found = [name for name, _ in model.named_parameters(remove_duplicate=False)], cls()

        def on_axis(placement: Placement) -> Placements:
            return tuple(placement if index == axis % axes else Replicate() for index in range(axes))

        for key, style in plan.items():
            path = f"{decoder}.{key}".lstrip(".")
            by_output = "colwise" in style and "embedding" not in style
            dims = {"weight": 0, "bias": 0} if by_output else {"weight": int("embedding" not in style)}
            for leaf, dim in dims.items():
                if "wise" in style and matching(f"{path}.{leaf}", names):
                    found.parameters[f"{path}.{leaf}"] = on_axis(Shard(dim))
                    found.outputs |= {path: on_axis(Replicate())} if by_output and style != "colwise" else {}
        return found

    def to_dict(self) -> dict[str, Any]:
        """Returns the map as its JSON file holds it."""
        sections = {
            name: {key: list(map(_text, value)) for key, value in _section(getattr(self, name), name).items()}
            for name in SECTIONS
        }
        mesh = None if self.mesh is None else grid_of(self.mesh).tolist()
        return {"version": VERSION, "mesh": mesh, **sections, "prediction": self.prediction}

    def save(self, path: "str | PathLike[str]") -> None:
        """Writes the map as JSON, replacing the file atomically."""
        file = paths.given(path)
        text = re.sub(
            r"\[[^{}:]*]", lambda found: json.dumps(json.loads(found[0])), json.dumps(self.to_dict(), indent=2)
        )
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            durable.replace_text(file, text + "\n")
        except OSError as error:
            raise ShardwrightError(f"cannot write to {file}: {error.strerror}; choose another path") from None


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Returns the names that match a pattern, in which `*` stands for any characters."""
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
