"""The pairs of column and row linear layers that tensor parallelism splits, and what each rank needs of them."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from shardwright.families.attention import OWN_COLUMNS
from shardwright.families.attention_heads import Heads
from shardwright.families.internals import LINEAR
from shardwright.families.peft import features, plain
from shardwright.families.spec import ModelSpec
from shardwright.runtime.partition import chunk

# All that we know of families by name. A config's `base_model_tp_plan` adds to the first two, and the probe tests
# every use of them, so a wrong entry costs speed and never exactness.
COLUMNS = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "q_b_proj", "kv_b_proj"),
    *("gate_proj", "up_proj", "gate_up_proj", "c_fc", "fc1", "dense_h_to_4h"),
}
ROWS = {"o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "dense_4h_to_h"}
# What a column layer's output holds, in order: "q" is a part for each query head, "k" for each KV head, "m" for
# each unit of the MLP. Any other layer has one "q" or "m" part.
PARTS = {"k_proj": "k", "v_proj": "k", "qkv_proj": "qkk", "c_attn": "qkk", "gate_up_proj": "mm"}


@dataclass(frozen=True)
class Region:
    """Column-parallel layers and the row-parallel layer that follows them: an attention or an MLP."""

    name: str  # of the module that holds the layers
    columns: tuple[str, ...]
    row: str
    entry: str  # the module whose input is the region's
    attention: bool
    inside: frozenset[str] = frozenset()  # the parameters that act before the row layer
    # Something between the layers mixes heads or units, such as a norm over all of them, so each rank gets all of
    # the columns' output. It still attends with just the heads that its part of the row layer reads, unless they
    # are mixed after attention too.
    whole: bool = False
    all_heads: bool = False

    @property
    def gathers_in_forward(self) -> bool:
        """Whether split tokens are gathered inside its module's forward, so that the forward can be tiled."""
        return self.entry == self.name and not self.attention

    def ways(self) -> list["Region"]:
        """Returns the ways to split it, cheapest first."""
        return [self, replace(self, whole=True), replace(self, whole=True, all_heads=True)]


def find(spec: ModelSpec, block_name: str) -> list[Region]:
    """Returns a block's regions by their layers' names. A probe must still show that each can be split."""
    plan = getattr(spec.config, "base_model_tp_plan", None) or {}
    plan, block = {key.rpartition(".")[2]: style for key, style in plan.items()}, spec.blocks[block_name]
    listed = tuple(f"{name}." for name, m in spec.layers[block_name].experts.items() if isinstance(m, nn.ModuleList))
    regions: list[Region] = []
    for name, module in block.named_modules(prefix=block_name):
        linears = [child for child, m in module.named_children() if isinstance(plain(m), LINEAR)]
        rows = [
            child for child in linears if child in ROWS or (child not in COLUMNS and "rowwise" in str(plan.get(child)))
        ]
        columns = tuple(c for c in linears if c not in rows and (c in COLUMNS or "colwise" in str(plan.get(c))))
        nested = any(name.startswith(f"{outer.entry}.") for outer in regions)
        if len(rows) != 1 or not columns or nested or name.startswith(listed):
            continue
        if module is not block:
            regions.append(Region(name, columns, rows[0], name, "Attention" in type(module).__name__))
        elif len(columns) == 1:  # an MLP with no module of its own
            regions.append(Region(name, columns, rows[0], f"{name}.{columns[0]}", False))
    return regions


class _ConfigView:
    def __init__(self, config: Any, **overrides: int) -> None:
        self.__dict__.update(overrides, _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_config"), name)


class Part:
    """One rank's work in a region. It reads the module's sizes, so it is made before `attributes` are set."""

    def __init__(self, region: Region, module: Any, ranks: int, index: int) -> None:
        self.region, self.module = region, module
        width = features(getattr(module, region.row))[0]
        self.held = chunk(width, ranks, index)  # the inputs of the row layer that this rank has weights for
        self.attributes: dict[str, Any] = {}
        self.heads: Heads | None = None
        self.head_count = 0
        self.makes = range(width) if region.whole else self.held  # the inputs of the row layer that it computes
        if region.whole and region.attention:
            self.attributes = {} if region.all_heads else {OWN_COLUMNS: (self.held, width, 0.0)}
        elif region.attention:
            self._take_heads(width, ranks, index)
        self.needs = {column: self._needs(column) for column in region.columns}

    def _take_heads(self, width: int, ranks: int, index: int) -> None:
        module = self.module
        size = next(getattr(module, name) for name in ("v_head_dim", "head_dim", "head_size") if hasattr(module, name))
        count = kv_count = self.head_count = width // size
        for column in self.region.columns:
            outputs = features(getattr(module, column))[1]
            if column == "v_proj":
                kv_count = outputs // size
            elif PARTS.get(column) == "qkk":
                kv_count = (outputs - width) // size // 2
        heads = Heads.of_rank(count, kv_count, ranks, index)
        self.makes = range(heads.queries.start * size, heads.queries.stop * size)
        # The model's own code cannot run on no heads, so a rank without any runs the first and discards it.
        self.heads = heads if heads.queries else Heads(range(1), heads.group)
        mine, mine_kv = len(self.heads.queries), len(self.heads.kv_after_repeat)
        values = {"num_heads": mine, "num_attention_heads": mine, "num_key_value_heads": mine_kv}
        values |= {"num_key_value_groups": mine // mine_kv}
        values |= dict.fromkeys(("split_size", "embed_dim", "all_head_size", "hidden_size"), mine * size)
        self.attributes = {name: value for name, value in values.items() if hasattr(module, name)}
        if hasattr(module, "config"):
            self.attributes["config"] = _ConfigView(
                module.config, num_attention_heads=mine, num_key_value_heads=mine_kv
            )

    def _needs(self, column: str) -> list[range]:
        """The outputs of a column layer that the module is given, in order."""
        outputs = features(getattr(self.module, column))[1]
        if self.region.whole:
            return [range(outputs)]
        if self.heads is None:
            parts = len(PARTS.get(column, "m"))
            return [
                range(i * outputs // parts + self.held.start, i * outputs // parts + self.held.stop)
                for i in range(parts)
            ]
        heads, counts = self.heads, {"q": self.head_count, "k": self.head_count // self.heads.group}
        kinds = PARTS.get(column, "q")
        size, start, needs = outputs // sum(counts[kind] for kind in kinds), 0, []
        for kind in kinds:
            runs = [heads.queries] if kind == "q" else [heads.kv]
            if kind == "k" and not heads.is_even:
                runs = [range(kv, kv + 1) for kv in heads.kv_after_repeat]
            needs += [range(start + run.start * size, start + run.stop * size) for run in runs]
            start += counts[kind] * size
        return needs

    def per_head(self) -> list[str]:
        """Returns the names of the module's own parameters that have one value a head, such as attention sinks."""
        own = self.module.named_parameters(recurse=False)
        return [name for name, parameter in own if self.heads and parameter.shape == (self.head_count,)]
