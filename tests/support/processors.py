"""Folders of tiny vision-language models, each with its family's real processor and chat template."""

import copy
import json
import re

import numpy as np
import torch
import transformers
from PIL import Image

from shardwright.families import internals
from tests.support import oracle, seeing, templates, tiny

SIDE = 6 * seeing.PATCH
_IDEFICS = {"size": {"longest_edge": 2 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
_QWEN = {"patch_size": seeing.PATCH, "size": {"shortest_edge": 256, "longest_edge": 1024}}
_NEXT = {"size": {"shortest_edge": SIDE}, "crop_size": SIDE, "image_grid_pinpoints": [[SIDE, 2 * SIDE]]}
_ROWS = "".join(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
# The template; the tokens that the config or the processor names; the image processor and its options; the processor's.
FAMILIES = {
    "Qwen3VL": (
        "qwen3_vl",
        {
            "image": "<|image_pad|>",
            "video": "<|video_pad|>",
            "vision_start": "<|vision_start|>",
            "vision_end": "<|vision_end|>",
        },
        ("Qwen2VLImageProcessor", _QWEN),
        {},
    ),
    "Gemma3": (
        "gemma3",
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        ("Gemma3ImageProcessor", {"size": {"height": SIDE, "width": SIDE}}),
        {"image_seq_length": 9},
    ),
    "Idefics3": (
        "idefics3",
        {"image": "<image>", "others": f"<fake_token_around_image><global-img>{_ROWS}"},
        ("Idefics3ImageProcessor", _IDEFICS),
        {"image_seq_len": 9},
    ),
    "Gemma4": (
        "gemma4",
        {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "audio": "<|audio|>", "video": "<|video|>"}
        | {"boa": "<|audio>", "eoa": "<audio|>"},
        ("Gemma4ImageProcessor", {"patch_size": seeing.PATCH, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        {"feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}},
    ),
    "LlavaNext": (
        "llava_next",
        {"image": "<image>"},
        ("LlavaNextImageProcessor", _NEXT),
        {"patch_size": seeing.PATCH, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
}
FAMILIES["Qwen3_5"] = "qwen3_5_nothink", *FAMILIES["Qwen3VL"][1:]


def write(kind, folder, dtype=torch.float32):
    template, tokens, (images, options), own = FAMILIES[kind]
    source = templates.source(template)
    tokenizer = copy.deepcopy(templates.tokenizer_for(source, source + "".join(tokens.values())))
    tokenizer.pad_token, named = "<s>", {name: token for name, token in tokens.items() if name != "others"}
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["extra_special_tokens"] = {f"{name}_token": token for name, token in named.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": images} | options))
    (folder / "processor_config.json").write_text(
        json.dumps(own | {"processor_class": f"{kind.replace('3_5', '3VL')}Processor"})
    )
    config = copy.deepcopy(seeing.named(kind).model.config)
    vars(config.text_config).update({name: len(tokenizer) for name in vars(config.text_config) if "vocab_size" in name})
    for name, token in named.items():
        setattr(config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(token))
    model = tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config), 1)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.to(dtype).save_pretrained(folder)
    return folder


def processor(folder):
    if re.search(
        "Qwen|Gemma4", (folder / "preprocessor_config.json").read_text()
    ):  # whose part for video needs torchvision
        return internals.processor_without_video(folder, False)
    return transformers.AutoProcessor.from_pretrained(folder)


def picture(seed, width=40, height=28):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def asking(*parts):
    """A string is text, and anything else an image."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": "user", "content": content}


def answering(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def inputs(folder, messages, prompt=False):
    """What transformers makes of a chat."""
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": prompt}
    return dict(processor(folder).apply_chat_template(messages, **options))


def logprobs(model, folder, messages, labels):
    """Those of a chat's labels, by plain transformers."""
    given = inputs(folder, messages)
    ids = given.pop("input_ids")
    return oracle.run(model, {"input_ids": ids, "labels": torch.tensor([labels])}, media=[given]).logprobs
