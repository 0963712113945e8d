"""What the command samples from: its options, and for the rest what the model's generation config says."""

from typing import Any

import transformers

from shardwright.config.inference import GenerateOptions
from shardwright.generate.call import cache_bytes
from shardwright.generate.drawing import Distribution
from shardwright.generate.requests import Stops
from shardwright.generate.sampler import Settings
from shardwright.models.blueprint import stop_tokens

# Of a generation config, the entries that shape its distribution or end its answers. No others are followed.
# Each cut has the value at which it does nothing, and its class. They are in transformers' order.
CUTS = {
    "top_h": (None, "TopHLogitsWarper"),
    "top_k": (0, "TopKLogitsWarper"),
    "top_p": (1, "TopPLogitsWarper"),
    "min_p": (0, "MinPLogitsWarper"),
    "typical_p": (1, "TypicalLogitsWarper"),
    "epsilon_cutoff": (0, "EpsilonLogitsWarper"),
    "eta_cutoff": (0, "EtaLogitsWarper"),
}
OUR_CUTS = ("top_k", "top_p", "min_p")
RULES = (
    *"no_repeat_ngram_size min_new_tokens min_length bad_words_ids sequence_bias suppress_tokens".split(),
    *"begin_suppress_tokens forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty".split(),
)


def followed(generation: Any, options: GenerateOptions) -> dict[str, Any]:
    """Returns the entries of a generation config that have an effect, and that no option replaces."""
    neutral: dict[str, Any] = {"repetition_penalty": 1, "stop_strings": []}
    neutral |= {name: None if name.endswith("_id") else 0 for name in RULES}
    if options.temperature:
        neutral |= {name: value for name, (value, _) in CUTS.items() if getattr(options, name, None) is None}
    found = {name: getattr(generation, name, None) for name in neutral}
    return {name: value for name, value in found.items() if value not in (None, [], neutral[name])}


def settings(generation: Any, options: GenerateOptions, tokenizer: Any) -> Settings:
    """Returns the sampler's settings."""
    given = followed(generation, options) | {
        x: getattr(options, x) for x in OUR_CUTS if getattr(options, x) is not None
    }
    cuts = {name: given[name] for name, (neutral, _) in CUTS.items() if given.get(name, neutral) != neutral}
    if set(cuts) - set(OUR_CUTS):
        warpers = [getattr(transformers, CUTS[name][1])(value) for name, value in cuts.items()]
        cuts = {"warper": transformers.LogitsProcessorList(warpers)}
    strings = given.get("stop_strings", [])
    strings = (*([strings] if isinstance(strings, str) else strings), *(options.stop or ()))
    rules, tokens = {name: given[name] for name in RULES if name in given}, stop_tokens(generation)
    return Settings(
        Distribution(options.temperature, repetition_penalty=given.get("repetition_penalty", 1.0), **cuts),
        Stops(frozenset(tokens), strings, tokenizer),
        options.batch_size,
        cache_bytes(options),
        rules,
    )
