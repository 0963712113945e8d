"""The few numbers of a model that the cost model needs. A layer's are the mean over its layers."""

from dataclasses import dataclass

from shardwright.families import regions
from shardwright.families.regions import features
from shardwright.families.spec import Mixer, ModelSpec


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
    attentions: list[Mixer]  # the sizes above are those of the widest

    @classmethod
    def of(cls, spec: ModelSpec) -> "Shape":
        layers, split = len(spec.blocks), {True: 0, False: 0}
        for region in (region for name in spec.blocks for region in regions.find(spec, name)):
            for linear in (*region.columns, region.row):
                split[region.attention] += sum(
                    p.numel() for p in spec.model.get_submodule(f"{region.name}.{linear}").parameters()
                )
        inside, (width, vocabulary) = sum(layer.parameters for layer in spec.layers.values()), features(spec.head)
        widest = max(spec.attentions, key=lambda one: one.heads * one.head_dim, default=Mixer("", "other"))
        return cls(
            layers,
            spec.config.hidden_size,
            widest.heads,
            widest.kv_heads,
            widest.head_dim,
            vocabulary,
            sum(p.numel() for p in spec.model.parameters()) - inside,
            split[True] / layers,
            split[False] / layers,
            (inside - sum(split.values())) / layers,
            (spec.active_parameters - width * vocabulary - sum(split.values())) / layers,
            spec.attentions,
        )

    def pairs(self, length: int) -> float:
        """Of a query and a key that it sees, in one sequence and a mean layer. A narrower layer's count for less."""
        spans = [(min(one.window or length, length), one.heads * one.head_dim) for one in self.attentions]
        work = sum(span * (length - span / 2) * width for span, width in spans)
        return work / max(1, self.heads * self.head_width) / self.layers
