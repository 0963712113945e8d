"""A model of any transformers class, with inputs to run it on: what `autoshard` and `check --sharding-map` take."""

import copy
from functools import partial
from typing import Any

import torch
import transformers

from shardwright.errors import ShardwrightError, brief
from shardwright.families import internals
from shardwright.models.blueprint import Blueprint


def model(blueprint: Blueprint, dtype: torch.dtype, weights: bool) -> Any:
    """Makes the model, of the class that it was saved from. Without `weights` it is on meta."""
    if weights and (blueprint.adapter or blueprint.scheme):
        raise ShardwrightError(
            f"a sharding map is checked on a plain model, which {blueprint.name} is not; name its base"
        )
    config = copy.deepcopy(blueprint.config)
    causal = (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    saved = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    options = {"dtype": dtype} | ({} if saved else {"trust_remote_code": blueprint.trust_remote_code})
    try:
        if weights:
            blueprint.source.weight_files()
            return (saved or kind).from_pretrained(blueprint.source.folder, config=config, **options).eval()
        with torch.device("meta"):
            return (partial(internals.from_config, saved) if saved else kind.from_config)(config, **options).eval()
    except (ValueError, ImportError, KeyError, OSError) as error:
        raise ShardwrightError(f"transformers cannot build {blueprint.source.name}: {brief(error)}") from None


def inputs(built: Any, rows: int, length: int, seed: int = 0) -> dict[str, Any]:
    """Makes a batch of random tokens, as keyword arguments of the model's forward."""
    if built.main_input_name != "input_ids":
        raise ShardwrightError(f"{type(built).__name__} does not take token ids; use Python, with inputs of your own")
    config = built.config.get_text_config()
    ids = torch.randint(config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(seed))
    found = {"input_ids": ids} | ({"decoder_input_ids": ids.clone()} if built.config.is_encoder_decoder else {})
    return found | ({"use_cache": False} if built.can_generate() else {})
