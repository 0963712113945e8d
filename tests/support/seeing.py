"""Tiny vision-language models of any class, with images in the form of its processor's.

The form is found by trying those that processors have, until plain transformers runs on one.
"""

import copy
import re
from dataclasses import dataclass
from functools import cache
from inspect import signature
from itertools import product

import torch
import transformers
from torch.nn.functional import pad
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import shardwright as sw
from scripts import shrink
from tests.support import equal, oracle, tiny

KINDS = {name: kind for kind, name in reversed(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items())}
SPECIAL = re.compile(r"((?:image|video|audio|vision|[be]o[ia])\w*_token)_(id|index)")
TEXT = range(3, tiny.VOCABULARY - 16)  # the rest of the vocabulary marks media
PATCH = 4
SHAPES = (2, 3), (4, 2), (3, 3), (2, 2), (2, 5)  # in tokens, where a model takes any


def _configs(name):
    kind = transformers.CONFIG_MAPPING[KINDS[name]]
    whole = kind(vision_config={}) if kind().to_dict().get("vision_config", {}) is None else kind()
    for _, values in shrink.configs(KINDS[name], whole.to_dict()):
        special = {}
        for key in values:
            if found := SPECIAL.fullmatch(key):
                values[key] = special.setdefault(found[1], tiny.VOCABULARY - 1 - len(special))
        for side in (6, 12, 8):
            yield shrink.seeing(copy.deepcopy(values), PATCH, side)


def _first(config, *names, default=None):
    owners = config.vision_config if hasattr(config, "vision_config") else config, config
    value = next((x for owner in owners for name in names if (x := getattr(owner, name, None))), default)
    return value[0] if isinstance(value, list | tuple) else value


def _forms(model):
    """Functions from a shape in tokens to one image's tensors."""
    config, takes = model.config, signature(model.forward).parameters
    patch, size = _first(config, "patch_size", default=PATCH), _first(config, "image_size", default=6 * PATCH)
    frames = _first(config, "temporal_patch_size", default=1)
    merge = _first(config, "spatial_merge_size", "merge_kernel_size", "pooling_kernel_size", "hidden_stride", default=2)

    def patches(tail, h, w):
        grid = torch.tensor([[1, h * merge, w * merge]])
        more = {"image_merge_sizes": torch.tensor([merge])} if "image_merge_sizes" in takes else {}
        return {"pixel_values": torch.randn(int(grid.prod()), *tail), "image_grid_thw": grid} | more

    def placed(merge, width, h, w):
        places = torch.cartesian_prod(torch.arange(h * merge), torch.arange(w * merge)).flip(1)
        spare = (0, 0, 0, 10 * merge**2 - len(places))
        pixels = pad(torch.rand(len(places), width), spare)
        return {"pixel_values": pixels[None], "image_position_ids": pad(places, spare, value=-1)[None]}

    def masked(h, w):
        mask = (torch.arange(40) < 4 * h * w).int()[None]
        shapes = torch.tensor([[2 * h, 2 * w]])
        return {
            "pixel_values": torch.randn(1, 40, 3 * patch**2),
            "spatial_shapes": shapes,
            "pixel_attention_mask": mask,
        }

    def strip(h, w):
        return {
            "pixel_values": torch.randn(1, 3, patch, 16 * h * w * patch),
            "target_sizes": 4 * torch.tensor([[h, w]]),
        }

    def tiles(h, w, of_mask=(size, size)):
        mask = torch.ones(1, w % 2 + 1, *of_mask, dtype=torch.bool)
        return {"pixel_values": torch.randn(1, mask.shape[1], 3, size, size), "pixel_attention_mask": mask}

    def sized(h, w):
        shape = [h * merge * patch, w * merge * patch]
        return {"pixel_values": torch.randn(1, 3, *shape), "image_sizes": torch.tensor([shape])}

    def any_resolution(h, w):
        return {"pixel_values": torch.randn(1, 3, 3, size, size), "image_sizes": torch.tensor([[size, 2 * size - w]])}

    if "image_grid_thw" in takes:
        for tail in ((3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch), (frames, patch, patch, 3)):
            yield lambda h, w, tail=tail: patches(tail, h, w)
    if "image_position_ids" in takes:
        yield lambda h, w: placed(merge, 3 * patch**2, h, w)
        yield lambda h, w: placed(1, 3 * (merge * patch) ** 2, h, w)
    yield from [masked] * ("spatial_shapes" in takes) + [strip] * ("target_sizes" in takes)
    yield from [tiles, lambda h, w: tiles(h, w, ())] * ("pixel_attention_mask" in takes)
    if "image_sizes" in takes and hasattr(config, "image_grid_pinpoints"):
        yield any_resolution
    if "image_sizes" in takes and hasattr(config, "spatial_merge_size"):
        yield sized
    if "high_res_pixel_values" in takes:
        high = config.high_res_vision_config.image_size
        names = {"pixel_values": size, "high_res_pixel_values": high}
        yield lambda *_: {name: torch.randn(1, 3, side, side) for name, side in names.items()}
    for name, count in product(("pixel_values_images", "pixel_values"), (2, 1)):
        if name in takes:
            yield lambda h, w, name=name, count=count: {name: torch.randn(w % count + 1, 3, size, size)}


def joined(rows):
    """The tensors of a batch whose rows have these images."""
    images = [image for row in rows for image in row]
    if not images:
        return {}
    if "pixel_attention_mask" in images[0] and images[0]["pixel_values"].ndim == 5:  # each row has its tiles
        empty = {name: x[:, :0] for name, x in images[0].items()}
        images = [{name: torch.cat([x[name] for x in (empty, *row)], 1) for name in empty} for row in rows]
    found = {}
    for name in images[0]:
        parts, dim = (
            [image[name] for image in images],
            3 if name == "pixel_values" and "target_sizes" in images[0] else 0,
        )
        largest = [max(sizes) for sizes in zip(*(x.shape for x in parts), strict=True)]
        short = (
            [n for d in reversed(range(x.ndim)) for n in (0, (largest[d] - x.shape[d]) * (d != dim))] for x in parts
        )
        found[name] = torch.cat(list(map(pad, parts, short)), dim)
    return found


@dataclass
class Seeing:
    """A model, and five images, each with its tokens."""

    model: object
    images: list
    tokens: list

    def document(self, *parts, seed=0):
        """A number stands for so much text, and a list for those images. Returns its ids and its images."""
        draw, ids, images = torch.Generator().manual_seed(seed), [], []
        for part in parts:
            if isinstance(part, int):
                ids += torch.randint(TEXT.start, TEXT.stop, (part,), generator=draw).tolist()
            else:
                ids, images = ids + [x for index in part for x in self.tokens[index]], images + part
        return ids, [self.images[index] for index in images]

    def _typed(self, ids):
        takes = signature(self.model.forward).parameters
        types = (ids == self.model.config.image_token_id).long()
        return {name: types for name in ("mm_token_type_ids", "token_type_ids") if name in takes}

    def inputs(self, document):
        """What a processor gives for one document, but for its ids."""
        ids = torch.tensor([document[0]])
        return (
            {"attention_mask": torch.ones_like(ids)} | self._typed(ids) | joined([document[1]]) if document[1] else {}
        )

    def prompt(self, document):
        return {"input_ids": torch.tensor([document[0]])} | self.inputs(document)

    def batch(self, *rows):
        """Rows of packed documents, padded on the left and the right in turn. Returns it, and the oracle's `media`."""
        length = max(sum(len(ids) for ids, _ in row) for row in rows)
        batch = {
            name: torch.zeros(len(rows), length, dtype=torch.long)
            for name in ("input_ids", "attention_mask", "position_ids")
        }
        for index, row in enumerate(rows):
            ids = [x for own, _ in row for x in own]
            place = index, slice(length - len(ids), None) if index % 2 else slice(len(ids))
            batch["input_ids"][place], batch["attention_mask"][place] = torch.tensor(ids), 1
            batch["position_ids"][place] = torch.cat([torch.arange(len(own)) for own, _ in row])
        is_image = batch["input_ids"] == self.model.config.image_token_id
        batch["labels"] = batch["input_ids"].masked_fill(is_image | (batch["attention_mask"] == 0), -100)
        batch |= self._typed(batch["input_ids"]) | joined([[x for _, images in row for x in images] for row in rows])
        return batch, [self.inputs(document) for row in rows for document in row]

    def mixed(self):
        """Documents of two images, of one and of none, and an image that comes twice."""
        parts = (2, [0], 1, [1], 4), (7,), ([2], 6), (5,), (3, [0], 9)
        a, b, c, d, e = (self.document(*own, seed=seed) for seed, own in enumerate(parts))
        return self.batch([a, b], [d], [c, e])

    def expected(self, batch, media, **options):
        return oracle.run(copy.deepcopy(self.model), batch, media=media, **options)


def _tokens(model, image):
    config, owner = model.config, next(x for x in (model.base_model, model) if hasattr(x, "get_image_features"))
    found = owner.get_image_features(**image, return_dict=True).pooler_output
    count = sum(x.numel() for x in found) // model.get_input_embeddings().weight.shape[1]
    starts, ends = (
        [getattr(config, f"{x}_{end}_token_id", None) for x in ("vision", "image")] for end in ("start", "end")
    )
    return [*[x for x in starts if x][:1], *[config.image_token_id] * count, *([x for x in ends if x] or [3])[:1]]


def _steadiest(made):
    """Some random weights make plain transformers' own gradient turn on their last bits, which would hide a fault."""

    def drawn(seed):
        for name, parameter in tiny.randomize(made.model, seed).named_parameters():
            if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores
                parameter.data.mul_(0.4)
        return made

    @cache
    def noise(seed):
        (batch, media), draw = drawn(seed).mixed(), torch.Generator().manual_seed(0)
        exact, nudged = made.expected(batch, media), copy.deepcopy(made.model)
        if not exact.norm < float("inf"):
            raise FloatingPointError("it is not finite")
        for parameter in nudged.parameters():
            parameter.data.mul_(1 + 2**-23 * torch.randn(parameter.shape, generator=draw))
        pairs = zip(exact.grads.values(), oracle.run(nudged, batch, media=media).grads.values(), strict=True)
        return max((a - b).norm() / (a.norm() + 1e-3 * exact.norm) for a, b in pairs if a is not None)

    steady = next((seed for seed in range(8) if noise(seed) < 2e-5), None)
    return drawn(min(range(8), key=noise) if steady is None else steady)


@cache
def build(name):
    """The first tiny config and form of images on which plain transformers runs."""
    failures, with_images = [], []
    for values in _configs(name):
        try:
            config = transformers.CONFIG_MAPPING[KINDS[name]].from_dict(values)
            with torch.device("meta"):
                blank = transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(config))
            if sum(p.numel() for p in blank.parameters()) > 3e7:
                raise MemoryError("it stays large")
            torch.manual_seed(0)
            model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
            tiny.randomize(model.float()).eval()
            model(input_ids=tiny.ids(1, 9) % TEXT.stop, use_cache=False)
        except Exception as error:
            failures.append(error)
            continue
        for form in _forms(model):
            try:
                images = [form(*shape) for shape in SHAPES]
                made = Seeing(model, images, [_tokens(model, image) for image in images])
                return _steadiest(made)
            except Exception as error:
                with_images.append(error)
    raise (with_images + failures)[0]


def named(short):
    return build(f"{short}ForConditionalGeneration")


def assert_step(model, made, batch, media, towers=True, reference=None, **options):
    """As `equal.assert_step`. Without `towers`, the model has set them aside, and the other gradients are compared."""
    expected = oracle.run(reference or copy.deepcopy(made.model), batch, media=media)
    if not towers:
        text = oracle.without_towers(copy.deepcopy(made.model))
        used, held = dict(text.named_parameters(remove_duplicate=False)), equal.held_names(model)
        expected.grads = {
            name: x if name in used else None for name, x in expected.grads.items() if name in used or name in held
        }
        expected.norm = (
            sum(float(expected.grads[name].double().square().sum()) for name, _ in text.named_parameters()) ** 0.5
        )
    equal.assert_step_gives(model, expected, batch, **options)
    equal.assert_close(sw.logits(model, batch), expected.logits, "logits")
    return expected


@torch.no_grad()
def assert_sampled(made, documents, found, temperature=1.0):
    """Each sampled token has the log-probability that plain transformers' `generate` gives it."""
    for document, samples in zip(documents, found, strict=True):
        for one in samples:
            ids, done = torch.tensor(one.token_ids), len(document[0])
            output = made.model.generate(
                **made.prompt(document),
                max_new_tokens=len(ids),
                eos_token_id=-1,
                do_sample=False,
                prefix_allowed_tokens_fn=lambda _, so_far, ids=ids, done=done: [int(ids[len(so_far) - done])],
                output_logits=True,
                return_dict_in_generate=True,
            )
            table = (torch.cat(output.logits) / temperature).log_softmax(-1)
            equal.assert_close(torch.tensor(one.logprobs), table[range(len(ids)), ids], "log-probabilities")


def prompts(made):
    """Some differ only in an image, after the same text or the same first image."""
    parts = (17, [0], 3), (17, [3], 3), (17, [0], 2, [1], 2), (17, [0], 2, [4], 2), (9,), ([2], 1), (17, [0], 3)
    return [made.document(*own) for own in parts]
