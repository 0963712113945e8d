"""The model and the batches that a check runs on."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers

from shardwright.errors import ShardwrightError
from shardwright.families import classifier, peft, towers
from shardwright.families.spec import ModelSpec
from shardwright.jobs.check.reference import Batch, ClassifierBatch, Rows
from shardwright.models import loading, lora
from shardwright.models.blueprint import Blueprint
from shardwright.models.overrides import override
from shardwright.parallel.options import Options
from shardwright.runtime import seeds
from shardwright.runtime.comm import job
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import size_text
from shardwright.weights import files
from shardwright.weights.quantized import matching
from shardwright.weights.quantized.readables import QuantizedWeight

VOCABULARY, MOST_LAYERS = 509, 16  # of the self-test's models
IMAGE_SIZES = (56, 112), (120, 84), (64, 64)


@dataclass(frozen=True)
class Specimen:
    """The model under test, which can be made both by plain transformers and under any layout."""

    name: str
    blank: Any  # the model, whose weights are not used
    plain: Callable[[torch.dtype], Any]  # by transformers alone, on this rank's device
    laid_out: Callable[[Options], Any]

    @classmethod
    def of_files(cls, blueprint: Blueprint) -> "Specimen":
        """Makes a specimen that is loaded from the blueprint's files each time."""
        # peft is the reference, and it puts an adapter on the base as that is stored.
        name, blueprint = blueprint.name, replace(blueprint, is_adapters_base=False)

        def plain(dtype: torch.dtype) -> Any:
            verbosity = transformers.logging.get_verbosity()
            transformers.logging.set_verbosity_error()  # a cut model's unused layers are no news
            try:
                model = _from_files(blueprint, dtype)
                model = model if blueprint.holds_towers else towers.set_aside(model)
                if blueprint.adapter is not None:
                    with warnings.catch_warnings(action="ignore"):
                        wrapper = lora.inject(model, blueprint.adapter.config)
                        wrapper.load_adapter(str(blueprint.adapter.source.folder), "default", True, "cpu")
                    for parameter in model.parameters():
                        if parameter.requires_grad:
                            parameter.data = parameter.data.to(dtype)
            finally:
                transformers.logging.set_verbosity(verbosity)
            return _ready(model)

        blank = blueprint.build(torch.float32)
        return cls(name, blank, plain, lambda options: peft.unwrapped(loading.load(blueprint, options)))

    @classmethod
    def of_model(cls, model: Any, name: str, layers: int | None) -> "Specimen":
        """Makes a specimen of copies of the user's model, cut to `layers` if given. The model is never changed."""
        config = copy.deepcopy(model.config)
        if layers is not None:
            override(config, "num_hidden_layers", layers)

        def copied(dtype: torch.dtype) -> Any:
            made = copy.deepcopy(model)
            if layers is not None:
                with seeds.seeded(0, torch.device("cpu")):
                    made = type(model)(copy.deepcopy(config))
                made.load_state_dict(model.state_dict(), strict=False)
            for parameter in made.parameters():  # buffers keep their type, as in from_pretrained
                parameter.data = parameter.data.to(dtype)
            return made.eval()

        def laid_out(options: Options) -> Any:
            loading.parallelize(made := copied(torch.float32), options)
            return made

        blank = model if layers is None else copied(torch.float32)
        return cls(name, blank, lambda dtype: _ready(copied(dtype)), laid_out)


def _from_files(blueprint: Blueprint, dtype: torch.dtype) -> Any:
    """By transformers' own loader. Of a quantized model it gets the dequantized weights, which it could not train."""
    blueprint.scheme.verify(blueprint.source.name)
    stored, config = files.open_tensors(blueprint.source.weight_files()), copy.deepcopy(blueprint.config)
    weights = matching.decoded(stored, blueprint.scheme)
    if not any(isinstance(x, QuantizedWeight) for x in weights.values()):
        options = {"trust_remote_code": blueprint.trust_remote_code, "ignore_mismatched_sizes": bool(blueprint.growth)}
        return blueprint.auto_class.from_pretrained(blueprint.source.folder, config=config, dtype=dtype, **options)
    blank = blueprint.build(dtype, whole=True)
    found = matching.match(blank, stored, blueprint.scheme).tensors
    state = {name: files.read(source) for name, source in found.items()}
    return type(blank).from_pretrained(None, config=config, state_dict=state, dtype=dtype)


def _ready(model: Any) -> Any:
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA has no soft cap
    return model.to(job.join().device).eval()


def tiny_model() -> Any:
    """Builds the self-test's model, with sizes that divide unevenly, a sliding window, GQA, biases and a tie."""
    windows = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2}
    return _tiny(transformers.Qwen2Config, num_hidden_layers=max(4, min(job.size(), MOST_LAYERS)), **windows)


def capped_model() -> Any:
    """Builds a model whose attention has a soft cap, for which a GPU needs another kernel."""
    caps = {"hidden_size": 90, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}
    return _tiny(transformers.Gemma2Config, num_hidden_layers=2, sliding_window=24, **caps)


def expert_model() -> Any:
    """Builds a mixture of five experts with biases, which no even rank count divides, and with attention sinks."""
    experts = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 48, "sliding_window": 24}
    return _tiny(transformers.GptOssConfig, num_hidden_layers=2, **experts)


def hybrid_model() -> Any:
    """Builds a hybrid: one layer of a convolution and a gated delta rule, and one of attention."""
    heads = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    widths = {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return _tiny(transformers.Qwen3_5TextConfig, **layers, **heads, **widths)


def seeing_model() -> tuple[Any, list[Batch]]:
    """Builds a model with M-RoPE and features after its first block, and rows of two images, none and one for it."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = {"vocab_size": VOCABULARY, "hidden_size": 96, "intermediate_size": 203, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 96, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        image_token_id=1,
    )
    with seeds.seeded(0, torch.device("cpu")):
        model, rows = _perturbed(transformers.AutoModelForImageTextToText.from_config(config)), []
        for grids in ([[1, 4, 6], [1, 8, 4]], [], [[1, 6, 10]]):
            ids = torch.randint(2, VOCABULARY, (1, 31))
            for start, (_, height, width) in zip((3, 20), grids, strict=False):
                ids[0, start : start + height * width // 4] = config.image_token_id
            row = {"input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).long()}
            pixels = torch.randn(4 * int(row["mm_token_type_ids"].sum()), 24)
            rows.append(row | ({"pixel_values": pixels, "image_grid_thw": torch.tensor(grids)} if grids else {}))
    return model.eval(), rows


@torch.no_grad()
def _perturbed(model: Any) -> Any:
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def _tiny(kind: Any, **more: Any) -> Any:
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 96, "intermediate_size": 203, "tie_word_embeddings": True}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16}
    with seeds.seeded(0, torch.device("cpu")):
        return _perturbed(transformers.AutoModelForCausalLM.from_config(kind(**sizes | heads | more)))


def made_up_batches(vocabulary: int, rows: int, length: int, seed: int) -> dict[str, Batch]:
    """Makes a plain, a padded and a packed batch of random tokens.

    The plain one has the full length. The others test the ends of documents, for which a quarter of it is enough.
    """
    generator = torch.Generator().manual_seed(seed)
    short = min(length, max(24, length // 4))

    def ids(count: int, width: int) -> torch.Tensor:
        return torch.randint(vocabulary, (count, width), generator=generator)

    padded, mask = ids(rows + 2, short), torch.ones(rows + 2, short, dtype=torch.long)
    mask[0, : short // 2] = 0
    mask[1, short // 3 + 1 :] = 0
    ignored = (torch.rand(padded.shape, generator=generator) < 0.25) | (mask == 0)
    ignored[-1, -1] = False
    cuts = [
        torch.arange(short).tensor_split([short * (1 + row % 2) // 5, short * 2 // 3]) for row in range(max(2, rows))
    ]
    positions = torch.stack([torch.cat([torch.arange(len(part)) for part in parts]) for parts in cuts])
    return {
        "plain": {"input_ids": ids(rows, length)},
        "padded": {"input_ids": padded, "attention_mask": mask, "labels": padded.masked_fill(ignored, -100)},
        "packed": {"input_ids": ids(*positions.shape), "position_ids": positions},
    }


def with_labels(batch: Batch, config: Any) -> Batch:
    """Returns a classifier's batch of these tokens, with a made-up label for each document."""
    count = len(Rows.of(batch | {"labels": batch["input_ids"]}).ids)
    return ClassifierBatch(batch, labels=classifier.made_up_labels(count, config))


def drawn_rows(seed: int) -> list[dict[str, Any]]:
    """Makes chats with two images, one and none. The images are noise, and of unlike sizes."""
    import PIL.Image

    noise = np.random.default_rng(seed % (1 << 63))
    images = [PIL.Image.fromarray(noise.integers(256, size=(*size, 3), dtype=np.uint8)) for size in IMAGE_SIZES]
    asked = "What differs between these?", "Describe it.", "Name a whale."
    rows = zip(
        asked, ("Only the noise differs.", "It is noise.", "The orca."), (images[:2], images[2:], []), strict=True
    )
    return [{"question": question, "answer": answer, "images": own} for question, answer, own in rows]


def verify_room(specimen: Specimen, tokens: int, copies: int) -> None:
    """Foresees a reference that one device cannot hold. The host keeps `copies` of the weights, as the truth."""
    spec, device = ModelSpec.of(specimen.blank), job.join().device
    layers, width = len(spec.blocks), spec.config.hidden_size
    in_blocks = sum(p.numel() for block in spec.blocks.values() for p in block.parameters())
    outside = sum(p.numel() for p in specimen.blank.parameters()) - in_blocks
    vocabulary = len(spec.head.weight)
    # A block keeps about two values for each output of its linear layers.
    kept = 2 * (spec.active_parameters - spec.head.weight.numel()) / layers / width

    def needs(depth: int) -> dict[torch.device, float]:
        weights = 4 * (outside + in_blocks / layers * depth)
        found = {torch.device("cpu"): copies * weights + 8 * tokens * vocabulary}
        found[device] = found.get(device, 0) + 2 * weights + 4 * tokens * (kept * depth + 7 * vocabulary)
        return found

    free = {place: usage.free_bytes(place) for place in needs(layers)}
    fitting = [
        depth for depth in range(1, layers + 1) if all(need <= free[place] for place, need in needs(depth).items())
    ]
    if layers not in fitting:
        place, need = next((place, need) for place, need in needs(layers).items() if need > free[place])
        way_out = (
            f"use --layers {fitting[-1]}, or a shorter --length" if fitting else "use --layers 1 and a shorter --length"
        )
        raise ShardwrightError(
            f"the one-device reference needs about {size_text(need)} on {place}, "
            f"and {size_text(free[place])} is free; {way_out}"
        )
