"""What inference servers need of the adapters and tokenizers that we save. vLLM's rules are those of release 0.32."""

import json
import shutil
from pathlib import Path
from typing import Any

from shardwright.errors import some
from shardwright.families import peft
from shardwright.families.classifier import padding_id, score_layer
from shardwright.models import lora
from shardwright.models.origin import ORIGIN
from shardwright.runtime.comm import control

DEFAULT_RANK = 16  # of vLLM's --max-lora-rank
LARGER_RANKS = (32, 64, 128, 256, 320, 512)  # all that it takes above that
MERGE = "to serve it, pass --merge, or run export --merge afterwards"


def adapter_notes(model: Any) -> list[str]:
    """Says what vLLM will need for this model's unmerged adapter, or why it will refuse it. All ranks call it.

    A classifier's needs settings even in peft, whose files have no place for them.
    """
    if score_layer(model) is not None:
        count, padding = model.config.num_labels, padding_id(model.config)
        return [
            f"peft gives this adapter's scores only on a base with num_labels={count} and pad_token_id={padding}; for "
            "transformers' pipeline or a server, pass --merge, or run export --merge afterwards"
        ]
    stages = control.gather("train", (_saved_whole(model), _adapted(model)))
    whole, adapted = (
        list(dict.fromkeys(name for names in side for name in names)) for side in zip(*stages, strict=True)
    )
    configs = list(peft.configs(model).values())
    rank = max(max([config.r, *config.rank_pattern.values()]) for config in configs)
    experts = [name for name in adapted if name.startswith("experts.")]
    causes = {
        f"it holds whole tensors ({some(whole, 3)})": bool(whole),
        "it uses DoRA": any(config.use_dora for config in configs),
        "its factors have biases": any(config.lora_bias for config in configs),
        f"its rank of {rank} is above {LARGER_RANKS[-1]}": rank > LARGER_RANKS[-1],
        f"it adapts only one of the experts' matrices, {some(experts)}": len(experts) == 1,
    }
    if found := [cause for cause, holds in causes.items() if holds]:
        return [f"vLLM will refuse this adapter, since {' and '.join(found)}; {MERGE}"]
    notes = []
    if rank > DEFAULT_RANK:
        fitting = next(most for most in LARGER_RANKS if most >= rank)
        notes.append(f"vLLM will need --max-lora-rank {fitting} for this adapter, whose rank is {rank}")
    if experts:
        notes.append(
            "vLLM will need --enable-mixed-moe-lora-format for this adapter, and is_3d_lora_weight set to true in "
            "its entry of --lora-modules, since it adapts the experts"
        )
    if ends := [name for name in adapted if name in ("head", "embedding")]:
        notes.append(
            f"vLLM takes LoRA on the {' and the '.join(ends)} in some families only, and refuses this adapter in the "
            f"others; {MERGE}"
        )
    return notes


def _saved_whole(model: Any) -> list[str]:
    """This rank's tensors that are saved with the adapter and are not LoRA's factors. A resized one is, even frozen."""
    saved = [name for name, p in model.named_parameters() if p.requires_grad or lora.belongs(model, name)]
    names = [peft.plain_name(name) for name in saved if ".lora_" not in name]
    return names or ["the resized embedding"] * bool(lora.resized_weights(model, getattr(model, ORIGIN).folder))


def _adapted(model: Any) -> list[str]:
    """Which of "embedding", "head" and "experts.MATRIX" have LoRA on this rank."""
    ends = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    stacked = (module for module in model.modules() if hasattr(module, "parameter_name") and module.num_experts > 1)
    return [name for name, module in ends.items() if hasattr(module, "lora_A")] + [
        f"experts.{module.parameter_name}" for module in stacked
    ]


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Saves it so that transformers 4 reads it as well as 5. llama.cpp's converter, for one, runs on 4."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    # Version 4 has named tokens under `extra_special_tokens`, where 5 writes the list of the unnamed ones.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.get("model_specific_special_tokens"):
        config["extra_special_tokens"] = named
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # Version 5 drops SentencePiece's file, which is all that the converter reads for Gemma and Phi-3. It takes the
    # added tokens from the config.
    pieces = Path(getattr(tokenizer, "vocab_file", None) or "")
    if pieces.name == "tokenizer.model" and pieces.is_file() and not (folder / pieces.name).exists():
        shutil.copyfile(pieces, folder / pieces.name)
    fields = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    config["added_tokens_decoder"] = {
        index: {field: getattr(token, field) for field in fields}
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
