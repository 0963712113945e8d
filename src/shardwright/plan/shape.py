"""The few numbers of a model that the cost model needs. A layer's are the mean over its layers."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.families import regions
from shardwright.families.experts import Experts
from shardwright.families.peft import features
from shardwright.families.spec import Mixer, ModelSpec
from shardwright.weights.quantized.readables import ByteLayout


@dataclass(frozen=True)
class Shape:
    """The sizes and parameter counts of a model, as the cost model reads them."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    outer: int  # parameters outside the layers
    attention: float  # a layer's parameters that a tensor axis splits, in attention
    mlp: float  # ... and in the MLP
    other: float  # those that it does not split
    other_used: float  # ... and of those, the ones that multiply a token
    recurrent: float  # ... and those of recurrent mixers
    experts: float  # those of the experts that `ep` can spread
    expert_count: int
    top_k: int
    routed_width: float  # of the tokens that go to them, counting a layer without any as 0
    attentions: list[Mixer]  # the sizes above are those of the widest
    adapters: float  # a layer's LoRA parameters, which are then all that is trained
    quantized: float  # the share of a layer's parameters that is held quantized
    quantized_bytes: float  # ... and their bytes, for each parameter of the layer
    towers: int = 0  # their parameters, if there are images
    towers_held: bool = False  # they are sharded, and trained as the rest is
    streams: int = 0  # of features, for each token of an image

    @classmethod
    def of(cls, spec: ModelSpec, adapters: int, byte_layouts: Mapping[str, ByteLayout]) -> "Shape":
        """Measures a model. `adapters` is the number of its LoRA parameters."""
        layers, split = len(spec.blocks), {True: 0, False: 0}
        for region in (region for name in spec.blocks for region in regions.find(spec, name)):
            for linear in (*region.columns, region.row):
                split[region.attention] += sum(
                    p.numel() for p in spec.model.get_submodule(f"{region.name}.{linear}").parameters()
                )
        inside, (width, vocabulary) = sum(layer.parameters for layer in spec.layers.values()), features(spec.head)
        widest = max(spec.attentions, key=lambda one: one.heads * one.head_dim, default=Mixer("", "other"))
        every = Experts.all_of(spec)
        experts, count = (
            sum(p.numel() for one in every for p in one.stacked()),
            max((one.count for one in every), default=0),
        )
        top_k = min(spec.top_k or count, count)
        mixers = (mixer for layer in spec.layers.values() for mixer in layer.mixers if mixer.kind == "recurrent")
        quantized = [(spec.model.get_parameter(name).numel(), one.encoding) for name, one in byte_layouts.items()]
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
            (inside - sum(split.values()) - experts) / layers,
            (spec.active_parameters - width * vocabulary - sum(split.values()) - experts * top_k / max(1, count))
            / layers,
            sum(p.numel() for mixer in mixers for p in spec.model.get_submodule(mixer.name).parameters()) / layers,
            experts / layers,
            count,
            top_k,
            sum(one.module.down_proj.shape[2 if one.module.is_transposed else 1] for one in every) / layers,
            spec.attentions,
            adapters / layers,
            sum(count for count, _ in quantized) / inside,
            sum(count / encoding.columns * encoding.width for count, encoding in quantized) / inside,
        )

    def pairs(self, length: int) -> float:
        """Counts the pairs of a query and a key that it attends to, in one sequence and a mean layer.

        The pairs of a layer that is narrower than the widest count for less.
        """
        spans = [(min(one.window or length, length), one.heads * one.head_dim) for one in self.attentions]
        work = sum(span * (length - span / 2) * width for span, width in spans)
        return work / max(1, self.heads * self.head_width) / self.layers
