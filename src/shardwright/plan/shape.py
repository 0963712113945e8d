"""The few numbers of a model that the cost model needs. A layer's are the mean over its layers."""

from dataclasses import dataclass

from shardwright.parallel import regions
from shardwright.parallel.anatomy import Anatomy
from shardwright.parallel.regions import features


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    outer: int  # parameters outside the layers
    attention: float  # a layer's parameters that a tensor axis splits, in attention
    mlp: float  # ... and in the MLP
    other: float  # those that it does not split, such as experts
    other_used: float  # ... and of those, the ones that multiply a token
    windows: list[int | None]  # of each layer

    @classmethod
    def of(cls, anatomy: Anatomy) -> "Shape":
        config, model, layers = anatomy.config, anatomy.model, len(anatomy.blocks)
        split = {True: 0, False: 0}
        for name, block in anatomy.blocks.items():
            for region in regions.find(config, name, block):
                for layer in (*region.columns, region.row):
                    split[region.attention] += sum(
                        p.numel() for p in model.get_submodule(f"{region.name}.{layer}").parameters()
                    )
        inside = sum(p.numel() for block in anatomy.blocks.values() for p in block.parameters())
        heads, (width, vocabulary) = getattr(config, "num_attention_heads", 0) or 0, features(anatomy.head)
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding"] * layers
        return cls(
            layers,
            config.hidden_size,
            heads,
            getattr(config, "num_key_value_heads", None) or heads,
            getattr(config, "head_dim", None) or config.hidden_size // max(1, heads),
            vocabulary,
            sum(p.numel() for p in model.parameters()) - inside,
            split[True] / layers,
            split[False] / layers,
            (inside - sum(split.values())) / layers,
            (anatomy.multiplying_weights - width * vocabulary - sum(split.values())) / layers,
            [window if "sliding" in kind else None for kind in kinds],
        )

    def pairs(self, length: int) -> float:
        """Of a query and a key that it sees, in one sequence and a mean layer."""
        spans = [min(window or length, length) for window in self.windows]
        return sum(span * (length - span / 2) for span in spans) / len(spans)
