"""The models that the servers are given: SmolLM2 and tiny ones, as our commands train and quantize them."""

import json
import shutil
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
import yaml
from huggingface_hub import snapshot_download

import shardwright as sw
from scripts import shrink
from tests.support import cli, tiny

TEXT = (
    "The harbour empties twice a day. At low water the boats lie on their sides in the mud, and the gulls walk between "
    "them looking for crabs. The ferry cannot cross until the channel has filled again, so the timetable on the wall "
    "of the ticket office moves by fifty minutes from one morning to the next. Visitors complain about it, and the "
    "people who live on the island have stopped noticing. In winter the wind holds the tide back, or drives it over "
    "the road, and then nobody trusts the timetable at all. They telephone the skipper, who looks out of her kitchen "
    "window at a post with white rings painted on it, counts the rings that are dry, and tells them when to come."
)
NEW_TOKENS = ["<|tide|>", "<ebb>"]
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 49152}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "output_router_logits": False}
EXPERTS |= {"norm_topk_prob": True}  # as published. llama.cpp does not read it
GATED = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA_4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
TINY = {
    "llama": SIZES | {"attention_bias": False, "mlp_bias": False},
    "qwen2": SIZES | {"layer_types": ["full_attention"] * 2, "use_sliding_window": False},
    "qwen3_moe": SIZES | EXPERTS,
    "mixtral": SIZES | {"num_local_experts": 4, "output_router_logits": False},
    "granitemoe": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoehybrid": SIZES
    | {"num_local_experts": 4, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "gemma4_text": SIZES | GEMMA_4,
    "qwen3_vl_moe": SIZES | EXPERTS,
    "qwen3_5": SIZES | GATED,
    "qwen3_5_moe": SIZES | GATED | EXPERTS | {"shared_expert_intermediate_size": 128},
}
RECIPES = {
    "embedding": {"GPTQModifier": {"scheme": {"W4A16": ["Linear", "Embedding"]}}},
    "mixed": {"GPTQModifier": {"scheme": {"W8A8": ["re:.*_attn"], "W4A16": ["re:.*mlp"]}}},
    "cache": {"QuantizationModifier": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}},
}


def documents():
    ids = tiny.tokenizer()(TEXT)["input_ids"]
    return [ids[:64], ids[64:]]


def _with_tower(family):
    """Qwen3.5 and Qwen3-VL are published with one, and servers know them by that class."""
    vision = next(shrink.configs(family))[1]["vision_config"] | {"out_hidden_size": SIZES["hidden_size"]}
    text = tiny.config(f"{family}_text", **TINY[family]).to_dict()
    text["rope_parameters"] |= {
        "mrope_section": [12, 10, 10] if "vl" in family else [3, 3, 2],
        "mrope_interleaved": True,
    }
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    config.text_config.full_attention_interval = 2  # llama.cpp reads it in place of `layer_types`
    return tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config))


def _coarse():
    """A Llama whose weights lose more to 8 bits than its activations do, which two programs never round alike.

    Each row's scale is set by a large weight for an input that is always zero.
    """
    model = tiny.model(**TINY["llama"])
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data[0] = 0
        elif name.endswith(tuple(f"{part}_proj.weight" for part in ("q", "k", "v", "gate", "up"))):
            weight.data[:, 0] = 4
    return model


def _tiny(name):
    if name == "coarse":
        return _coarse()
    return _with_tower(name) if name.startswith(("qwen3_5", "qwen3_vl")) else tiny.model(name, **TINY[name])


class Outputs:
    """Each is made once."""

    def __init__(self, root: Path):
        self.root, self.corpus = root, root / "corpus.txt"
        self.corpus.write_text(topics["execmodel"])
        self.base, self.trained, self.quantized = map(cache, (self.base, self.trained, self.quantized))

    def _new(self, name):
        (folder := self.root / f"{len(list(self.root.iterdir()))}-{name}").mkdir()
        return folder

    def base(self, name):
        """SmolLM2 for "smol". Else a tiny model in bfloat16 or in the type after a hyphen."""
        published = Path(snapshot_download(tiny.SMOL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
        if name == "smol":
            return published
        family, _, dtype = name.partition("-")
        _tiny(family).to(getattr(torch, dtype or "bfloat16")).save_pretrained(folder := self._new(name))
        for file in ("tokenizer.json", "tokenizer_config.json"):  # the converter takes only tokenizers that it knows
            shutil.copyfile(published / file, folder / file)
        return folder

    def trained(self, name, *options):
        """The folder, and the run's log."""
        base, folder = self.base(name), self._new(f"{name}-trained")
        rows = [{"text": f"{NEW_TOKENS[0]}{sentence}{NEW_TOKENS[1]}"} for sentence in TEXT.split(". ")]
        (folder / "rows.json").write_text(json.dumps(rows))
        rate = 3e-3 if "--lora" in options or name != "smol" else 3e-4
        given = "--data", folder / "rows.json", "--steps", 3, "--length", 128, "--learning-rate", rate
        return folder / "out", cli.run("train", base, *given, *options, "--out", folder / "out").stderr

    def quantized(self, name, scheme):
        """`scheme` may name a recipe."""
        base, folder = self.base(name), self._new(f"{name}-{scheme}")
        options = {"scheme": scheme, "method": "rtn" if name == "coarse" else "gptq"}
        if scheme in RECIPES:
            options = {"recipe": folder / "given.yaml"}
            options["recipe"].write_text(yaml.safe_dump(RECIPES[scheme]))
        sw.quantize(base, self.corpus, out=folder, samples=4, length=128, held_out=0, **options)
        return folder

    def distilled(self, name, scheme):
        """At a rate that changes many codes."""
        options = {"objective": "distill", "teacher": self.base(name), "steps": 2, "length": 64, "learning_rate": 0.01}
        start, out = self.quantized(name, scheme), self._new(name)
        sw.train(start, self.corpus, keep_quantized=True, out=out, **options)
        return out
