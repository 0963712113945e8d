"""A model's config and files, before any weights are read."""

import copy
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from shardwright.data.rows import Reading
from shardwright.errors import ShardwrightError, brief
from shardwright.families.peft import unwrapped
from shardwright.families.spec import ModelSpec, position_limit
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.weights import hub, packed
from shardwright.weights.growth import Growth


@dataclass(frozen=True)
class Blueprint:
    source: hub.Source
    config: Any
    generation: Any
    trust_remote_code: bool
    broadcast: bool  # only rank 0 has the files
    quantized: bool = False
    own_tokenizer: Any = None  # in place of the source's
    growth: Growth | None = None

    @classmethod
    def read(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
        overrides: dict[str, Any] | None = None,
        broadcast: bool | None = None,
    ) -> "Blueprint":
        """All ranks call it. By default it broadcasts if some host lacks the files."""

        def locate() -> hub.Source:
            return hub.locate(model if isinstance(model, str) else Path(model), revision, trust_remote_code)

        def describe(source: hub.Source, alone: bool) -> Blueprint:
            config = _read_config(source, trust_remote_code, overrides or {})
            if quantization := vars(config).pop("quantization_config", None):
                packed.verify_readable(source.name, quantization)
                log.info(f"{source.name} is quantized, and its weights are dequantized as they are read")
                return cls(source, config, read_generation(source), trust_remote_code, alone, quantized=True)
            return cls(source, config, read_generation(source), trust_remote_code, alone)

        if not broadcast:
            hosts = len(control.host_ranks("sw.load")) < job.size()
            try:
                source = control.once_a_host("sw.load", locate)
                read = control.together("sw.load", lambda: describe(source, False))
                if hosts and len(set(control.gather("sw.load", _has_weights(source)))) > 1:
                    raise ShardwrightError(f"not every host has the weights of {model}")
                return read
            except ShardwrightError as error:
                if not hosts:
                    raise
                if broadcast is not None:
                    raise ShardwrightError(
                        f"{error}. If only rank 0's host has the files, pass broadcast=True"
                    ) from None
        found = control.from_first("sw.load", lambda: describe(locate(), True))
        if broadcast is None:
            log.info(f"not every host has {model}, so rank 0 reads it for all")
        return found

    @classmethod
    def of_model(cls, model: Any) -> "Blueprint":
        """For its config alone."""
        config = ModelSpec.of(unwrapped(model)).model.config
        source = hub.Source(config.name_or_path or type(model).__name__, Path(os.devnull))
        return cls(source, copy.deepcopy(config), None, hasattr(config, "auto_map"), False)

    def build(self, dtype: torch.dtype) -> Any:
        """The model on meta."""
        config = copy.deepcopy(self.config)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map"):
            raise ShardwrightError(
                f"{self.source.name} is a {config.model_type} model; only causal language models can be laid out"
            )
        try:
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(
                    config, dtype=dtype, trust_remote_code=self.trust_remote_code
                )
        except (ValueError, ImportError, KeyError, ZeroDivisionError, AssertionError) as error:
            raise ShardwrightError(
                f"transformers cannot build {self.source.name} from its config: {brief(error)}"
            ) from None
        if self.generation is not None:
            model.generation_config = copy.deepcopy(self.generation)
        return model.eval()

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def reading(self, column: str | None, answers_only: bool) -> Reading:
        return Reading(self.vocabulary, column, answers_only, stops=stop_tokens(self.generation or self.config))

    def length(self, asked: int | None, default: int = 2048) -> int:
        """The sequence length to use, if the model can take it."""
        trained = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if asked is None:
            return min(default, trained) if isinstance(trained, int) and trained > 0 else default
        if asked < 2:
            raise ShardwrightError(f"a length of {asked} leaves no token to predict; use 2 or more")
        if (limit := position_limit(self.config)) is not None and asked > limit:
            raise ShardwrightError(
                f"{self.source.name} has {limit} positions, fewer than the length {asked}; use --length {limit}"
            )
        if isinstance(trained, int) and 0 < trained < asked:
            log.warning(f"the length {asked} is past the {trained} positions that {self.source.name} was trained on")
        return asked

    def tokenizer(self) -> Any:
        """All ranks call it."""
        if self.own_tokenizer is not None:
            return self.own_tokenizer
        share = control.from_first if self.broadcast else control.together
        return share("reading the tokenizer", self._read_tokenizer)

    def tokenizer_if_any(self) -> Any:
        with suppress(ShardwrightError):
            return self.tokenizer()
        return None

    def _read_tokenizer(self) -> Any:
        folder = self.source.folder
        reason = "it has no tokenizer files"
        # Without its files, transformers makes an empty tokenizer and says nothing.
        if any(file for pattern in hub.COMPANIONS for file in folder.glob(pattern)):
            try:
                return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
            except Exception as error:  # the tokenizers library raises bare Exceptions
                reason = brief(error)
        raise ShardwrightError(
            f"text needs the tokenizer of {self.source.name}, but {reason}; add them, or use --data random"
        )


def stop_tokens(config: Any) -> tuple[int, ...]:
    """Of a generation config, or a model's."""
    ids = getattr(config, "eos_token_id", None)
    return () if ids is None else (ids,) if isinstance(ids, int) else tuple(ids)


def _has_weights(source: hub.Source) -> bool:
    with suppress(ShardwrightError):
        return source.on_hub or bool(source.weight_files())
    return False


def _read_config(source: hub.Source, trust_remote_code: bool, overrides: dict[str, Any]) -> Any:
    file = source.folder / source.config_name
    if not file.is_file() and (source.folder / "adapter_config.json").is_file():
        raise ShardwrightError(
            f"{source.name} is a LoRA adapter; make a model of it with train --merge or export --merge"
        )
    if not file.is_file():
        raise ShardwrightError(f"{source.name} has no config.json; give the folder or hub id of a transformers model")
    try:
        place = source.folder if source.config_name == "config.json" else file
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code)
        for name, value in overrides.items():
            override(config, name, value)
    except (OSError, ValueError, TypeError, KeyError, StrictDataclassError) as error:
        if "trust_remote_code" in str(error):
            raise ShardwrightError(
                f"{source.name} needs code from its own repository; read that code, then pass --trust-remote-code"
            ) from None
        raise ShardwrightError(f"{file} is not a config that transformers can use: {brief(error)}") from None
    return config


def override(config: Any, name: str, value: Any) -> None:
    text = config.get_text_config()
    if name == "rope_theta":
        rope = getattr(text, "rope_parameters", None)
        if not rope:
            raise ShardwrightError(f"{config.model_type} has no rotary embedding, so there is no rope theta to set")
        if not value > 0:
            raise ShardwrightError(f"rope theta is {value}; it must be above zero")
        # Where kinds of layer differ, it is the one that sees the whole context that needs a longer period.
        rope.get("full_attention", rope)["rope_theta"] = float(value)
        return
    owners = [part for part in (config, text) if hasattr(part, name)]
    if not owners:
        raise ShardwrightError(
            f"the config of {config.model_type} has no {name!r} to override; check the name in config.json"
        )
    if name == "num_hidden_layers":
        for key, per_layer in list(vars(text).items()):
            as_long = isinstance(per_layer, list) and len(per_layer) == text.num_hidden_layers
            if as_long and "token" not in key and key != "architectures":
                setattr(text, key, (per_layer * value)[:value])
    for owner in owners:
        setattr(owner, name, value)


def read_generation(source: hub.Source) -> Any:
    with suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(source.folder)
    return None
