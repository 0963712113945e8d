"""A model's config and files, before any weights are read."""

import copy
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from shardwright.config.shared import LENGTH, ModelOptions
from shardwright.data.chat.foreign import with_processors_template
from shardwright.data.images.processing import Processing
from shardwright.data.rows import Reading
from shardwright.errors import ShardwrightError, brief
from shardwright.families import classifier, internals, towers
from shardwright.families.peft import unwrapped
from shardwright.families.spec import ModelSpec, position_limit
from shardwright.families.vision import interface
from shardwright.models.adapter import Adapter
from shardwright.models.card import Card
from shardwright.models.outputs import Outputs
from shardwright.models.overrides import is_rope, override, verify_rope
from shardwright.runtime import model_files
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.weights import files, hub
from shardwright.weights.growth import Growth
from shardwright.weights.quantized.scheme import Scheme


@dataclass(frozen=True)
class Blueprint:
    """A model's config and the place of its weights, from which `build` makes the model on the meta device."""

    source: hub.ModelFiles
    config: Any
    generation: Any
    trust_remote_code: bool
    broadcast: bool  # only rank 0 has the files
    scheme: Scheme = field(default_factory=Scheme)
    own_tokenizer: Any = None  # in place of the source's
    growth: Growth | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # that `config` has had
    adapter: Adapter | None = None  # on top of `source`
    is_adapters_base: bool = False  # the user named the adapter alone, and so means the model as it was trained
    as_first_released: bool = False  # by AutoModelForCausalLM and with nothing set aside, for what was stored then
    holds_towers: bool = False  # as weights like any other, so that they can be trained
    has_new_head: bool = False  # it is a classifier, and the weights are a language model's
    before_head: Any = None  # the config as it was read, if `with_head` has changed it
    model_class: Any = None  # a caller's own choice, in place of the language model that the config implies
    live: Any = None  # a model in memory, whose weights are read in place of the source's

    @classmethod
    def of(cls, options: ModelOptions, overrides: dict[str, Any] | None = None) -> "Blueprint":
        """Reads the blueprint of a job's model, which Python may give as one that is in memory."""
        model: Any = options.model
        if isinstance(model, torch.nn.Module):
            return cls.of_model(model)
        return cls.read(model, options.revision, options.trust_remote_code, overrides)

    @classmethod
    def read(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
        overrides: dict[str, Any] | None = None,
        broadcast: bool | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> "Blueprint":
        """Reads the config of a hub id or a folder, which may be an adapter's. All ranks call it.

        By default rank 0 will broadcast the weights if some host lacks the files.
        """

        def locate() -> tuple[hub.ModelFiles, Adapter | None]:
            source = hub.locate(model if isinstance(model, str) else Path(model), revision, trust_remote_code)
            own = Adapter.at(source, alone=True)
            if adapter is None:
                return (own.locate_base(trust_remote_code) if own else source), own
            if own:
                raise ShardwrightError(f"{model} is an adapter already; name its base, or leave adapter= out")
            if (named := Adapter.at(hub.locate(adapter if isinstance(adapter, str) else Path(adapter)))) is None:
                raise ShardwrightError(f"{adapter} has no adapter_config.json and adapter weights; give their folder")
            return source, named

        def describe(source: hub.ModelFiles, found: Adapter | None, alone: bool) -> Blueprint:
            changes = (found.base.get("overrides", {}) if found else {}) | (overrides or {})
            config = _read_config(source, trust_remote_code, changes)
            scheme = Scheme.taken_from(config) or (
                Scheme.in_folder(source.folder) if source.config_name == "config.json" else Scheme()
            )
            made = cls(source, config, read_generation(source), trust_remote_code, alone, scheme, overrides=changes)
            return made._with(found, adapter is None) if found else made

        if not broadcast:
            hosts = len(control.host_ranks("sw.load")) < job.size()
            try:
                source, found = control.once_a_host("sw.load", locate)
                read = control.together("sw.load", lambda: describe(source, found, False))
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
        read = control.from_first("sw.load", lambda: describe(*locate(), True))
        if broadcast is None:
            log.info(f"not every host has {model}, so rank 0 reads it for all")
        return read

    def _with(self, adapter: Adapter, is_base: bool) -> "Blueprint":
        own = replace(self, source=adapter.source)._read_tokenizer() if adapter.has_own_tokenizer(self.source) else None
        generation = read_generation(adapter.source) or self.generation
        adapter = replace(adapter, is_cut=self.is_cut)
        made = replace(self, adapter=adapter, is_adapters_base=is_base, own_tokenizer=own, generation=generation)
        if adapter.config.task_type not in (None, "CAUSAL_LM", "SEQ_CLS"):
            raise ShardwrightError(
                f"{adapter.source.name} is an adapter for the task {adapter.config.task_type}, and only causal "
                "language models and their sequence classifiers can be laid out; use plain peft for it"
            )
        if outputs := adapter.outputs(Outputs.of(self.config) if self.classifies else None):
            if "outputs" not in adapter.base and "pad_token_id" not in self.overrides:
                with suppress(ShardwrightError):  # TRL trains with its tokenizer's, and saves that only there
                    padding = (own or replace(self, source=adapter.source)._read_tokenizer()).pad_token_id
                    outputs = outputs if padding is None else replace(outputs, pad_token_id=padding)
            made = replace(replace(made, adapter=None).with_head(outputs, renames=True), adapter=adapter)
        made = made.holding_towers_in(files.open_tensors([adapter.file]))
        return made if adapter.vocabulary in (0, self.vocabulary) else made.resized(adapter.vocabulary, {})

    @classmethod
    def of_model(cls, model: Any) -> "Blueprint":
        """Describes a model in memory by its config alone, which is enough to plan for it."""
        spec = ModelSpec.of(unwrapped(model))
        config = copy.deepcopy(spec.model.config)
        config.architectures = [type(spec.model).__name__] if spec.head_kind.pools else config.architectures
        source = hub.ModelFiles(config.name_or_path or type(model).__name__, Path(os.devnull))
        return cls(source, config, None, hasattr(config, "auto_map"), False)

    @property
    def name(self) -> str:
        """The model's name, as the user gave it."""
        return (self.adapter.source if self.adapter and self.is_adapters_base else self.source).name

    @property
    def base_name(self) -> str:
        """The hub id or the absolute path by which an adapter names these weights."""
        return self.source.name if self.source.on_hub else str(self.source.folder)

    @property
    def is_cut(self) -> bool:
        """Whether an override has changed the number of layers."""
        return any(name.endswith("num_hidden_layers") for name in self.overrides)

    @property
    def packed(self) -> str | None:
        """The format that the base was quantized to under its adapter, if the user named only the adapter."""
        return self.adapter.base.get("packed") if self.adapter and self.is_adapters_base else None

    @property
    def classifies(self) -> bool:
        """Whether the model is a sequence classifier."""
        return classifier.classifies(self.config)

    def with_head(self, outputs: Outputs, renames: bool = False) -> "Blueprint":
        """Returns the blueprint of a classifier. One that is already keeps its head, and its names unless `renames`."""
        if not self.classifies:
            self.build(torch.float32, whole=True)  # which refuses what is no language model
        changed = replace(self, config=outputs.given_to(self.config), before_head=self.before_head or self.config)
        if self.classifies:
            if self.config.num_labels != len(outputs.names):
                raise ShardwrightError(
                    f"{self.name} is a classifier with {self.config.num_labels} outputs, and {len(outputs.names)} are "
                    "needed; for a new head, start from a language model"
                )
            return changed if renames else self
        if self.adapter:
            raise ShardwrightError(
                f"{self.adapter.source.name} is a language model's adapter; give the head to its export with --merge"
            )
        return replace(changed, has_new_head=True)

    def verify_language_model(self, purpose: str) -> None:
        """Refuses a classifier for a job that needs a distribution over tokens."""
        if self.classifies:
            raise ShardwrightError(
                f"{self.name} is a {self.config.architectures[0]}, and {purpose} needs a language model; train a "
                "classifier with --objective reward or classify, and score rows with eval"
            )

    @property
    def auto_class(self) -> Any:
        """The auto class of transformers that builds this model. It refuses all that are not built on a decoder."""
        self._verify_decoder()
        found = transformers.AutoModelForCausalLM if self.as_first_released else towers.auto_class(self.config)
        if found is None:
            raise ShardwrightError(
                f"{self.source.name} is a {self.config.model_type} model; only causal language models, and the "
                "vision-language models and sequence classifiers that are built on one, can be laid out"
            )
        is_prefix = getattr(self.config.get_text_config(), "use_bidirectional_attention", None) is True
        if is_prefix and type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ShardwrightError(
                f"{self.source.name} reads its text in both directions, so each token would see its own label; use "
                "plain transformers for this model"
            )
        return found

    def build(self, dtype: torch.dtype, whole: bool = False, **options: Any) -> Any:
        """Builds the model on the meta device. Unless it is to be `whole`, its vision and audio towers are set aside.

        `options` go to transformers' `from_config`.
        """
        if self.model_class:
            make = partial(internals.from_config, self.model_class)
        else:
            make = partial(self.auto_class.from_config, trust_remote_code=self.trust_remote_code)
        try:
            with torch.device("meta"):
                model = make(copy.deepcopy(self.config), dtype=dtype, **options).eval()
        except (ValueError, ImportError, KeyError, ZeroDivisionError, AssertionError, TypeError) as error:
            raise ShardwrightError(
                f"transformers cannot build {self.source.name} from its config: {brief(error)}"
            ) from None
        if not self.model_class:
            self._verify_class(type(model).__name__)
        if self.before_head and (embedding := model.get_input_embeddings()).padding_idx is not None:
            # As under TRL, a token that becomes the padding token, such as the stop token, keeps its gradient.
            own = classifier.padding_id(self.before_head)
            embedding.padding_idx = None if own is None else own % embedding.num_embeddings
        if self.generation is not None and not self.classifies:
            model.generation_config = copy.deepcopy(self.generation)
        return model if whole or self.holds_towers or self.as_first_released else towers.set_aside(model)

    @property
    def _declares_generation(self) -> bool:
        generates: tuple[str, ...] = ("ForCausalLM", "LMHeadModel", "WithLMHead")
        generates += () if getattr(self.config, "is_encoder_decoder", False) else ("ForConditionalGeneration",)
        return any(name.endswith(generates) for name in self.config.architectures or ())

    def _verify_decoder(self) -> None:
        config, declared = self.config, next(iter(self.config.architectures or ()), self.config.model_type)
        is_causal = any(getattr(config, name, False) for name in ("is_decoder", "causal", "is_encoder_decoder"))
        is_bare = declared.endswith("Model") and not self._declares_generation and not hasattr(config, "auto_map")
        modules = self.source.folder / hub.EMBEDDING_MODULES  # a reranker has it too, and uses its head
        if modules.is_file() and b"Pooling" in modules.read_bytes() and not self.classifies:
            what = "an embedding model of sentence-transformers, which has no head"
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (is_causal or self._declares_generation):
            what = f"an encoder ({declared}), which reads its text in both directions"
        elif is_bare and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            what = f"a {declared}, which has no head and gives only embeddings"
        else:
            return
        raise ShardwrightError(
            f"{self.source.name} is {what}; we lay out causal language models and what is built on them, so use plain "
            "transformers for this one"
        )

    def _verify_class(self, built: str) -> None:
        """Refuses a checkpoint with another head, such as a token classifier, whose trunk we would take."""
        declared = self.config.architectures or [built]
        if built not in declared and not self._declares_generation:
            raise ShardwrightError(
                f"{self.source.name} is a {declared[0]}, and we would make a {built} of it; use plain transformers for "
                "this model. If it is a language model, correct `architectures` in its config.json"
            )

    def holding_towers_in(self, adapter: Mapping[str, files.Readable]) -> "Blueprint":
        """Returns a blueprint that holds its towers if these tensors of an adapter change them."""
        names = towers.find(self.build(torch.float32, whole=True)) if self.config.sub_configs else []
        changed = (x for key, x in adapter.items() if towers.holds(names, key) and "lora_A" not in key)
        return replace(self, holds_towers=True) if any(files.read(x).any() for x in changed) else self

    def training_towers(self, wanted: bool = True) -> "Blueprint":
        """Returns the blueprint of a model that holds its towers, if that is wanted. It refuses one that has none."""
        if wanted and not towers.find(self.build(torch.float32, whole=True)):
            raise ShardwrightError(f"{self.name} has no towers to train; leave that option out")
        return replace(self, holds_towers=True) if wanted else self

    def resized(self, tokens: int, pieces: dict[int, list[int]]) -> "Blueprint":
        """Returns the blueprint with a vocabulary of this size. `pieces` has the old tokens that spell each new one."""
        config, stored = copy.deepcopy(self.config), self.vocabulary
        for part in (config, config.get_text_config()):
            for name, value in list(vars(part).items()):
                if "vocab_size" in name and value == stored:
                    setattr(part, name, tokens)
        if config.get_text_config().vocab_size != tokens:
            raise ShardwrightError(f"the config of {config.model_type} has no vocabulary size to raise; add no tokens")
        return replace(self, config=config, growth=Growth(stored, pieces))

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def reading(self, column: str | None, answers_only: bool) -> Reading:
        """Returns what the data reader needs to know of this model, with the user's choices."""
        stops = stop_tokens(self.generation or self.config)
        return Reading(self.vocabulary, column, answers_only, stops=stops, images=self._processing())

    def _processing(self) -> Processing | None:
        if (placeholder := interface.placeholder(self.config, "image")) is None:
            return None
        folder = self.source.folder
        paths = (folder / name for name in (*model_files.PROCESSOR, *model_files.TEMPLATES))
        identity = repr([transformers.__version__, *(file.read_bytes() for file in paths if file.is_file())])
        return Processing(folder, self.trust_remote_code, hashlib.sha256(identity.encode()).hexdigest(), placeholder)

    def card(self) -> Card:
        """Returns what a model that is made from this one inherits in its card."""
        base = Card.of_source(self.source.folder)
        own = Card.of_source(self.adapter.source.folder) if self.adapter else base
        return replace(own, base=own.base or base.base, licence=own.licence or base.licence)

    @property
    def positions(self) -> int:
        """The longest sequence that the model is made for."""
        trained = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return trained if isinstance(trained, int) and trained > 0 else int(LENGTH.most)

    def length(self, asked: int | None, default: int = 2048) -> int:
        """Returns the sequence length to use. It refuses one that the model has no positions for."""
        if asked is None:
            return min(default, self.positions)
        if asked < 2:
            raise ShardwrightError(f"a length of {asked} leaves no token to predict; use 2 or more")
        if (limit := position_limit(self.config)) is not None and asked > limit:
            raise ShardwrightError(
                f"{self.source.name} has {limit} positions, fewer than the length {asked}; use --length {limit}"
            )
        if asked > self.positions:
            log.warning(f"the length {asked} is past the {self.positions} positions that {self.name} was trained on")
        return asked

    def tokenizer(self) -> Any:
        """Loads the tokenizer. All ranks call it."""
        if self.own_tokenizer is not None:
            return self.own_tokenizer
        share = control.from_first if self.broadcast else control.together
        return share("reading the tokenizer", self._read_tokenizer)

    def tokenizer_if_any(self) -> Any:
        """Loads the tokenizer, or returns None if the model has none that loads. All ranks call it."""
        with suppress(ShardwrightError):
            return self.tokenizer()
        return None

    def _read_tokenizer(self) -> Any:
        folder = self.source.folder
        reason = "it has no tokenizer files"
        # Without its files, transformers makes an empty tokenizer and says nothing.
        if set(model_files.companions(folder)) & {*model_files.VOCABULARIES, "tokenizer_config.json"}:
            try:
                found = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
                return with_processors_template(found, folder)
            except Exception as error:  # the tokenizers library raises bare Exceptions
                reason = brief(error)
        raise ShardwrightError(
            f"text needs the tokenizer of {self.source.name}, but {reason}; add them, or use --data random"
        )


def stop_tokens(config: Any) -> tuple[int, ...]:
    """Returns the end-of-sequence ids of a generation config, or of a model's config."""
    ids = getattr(config, "eos_token_id", None)
    return () if ids is None else (ids,) if isinstance(ids, int) else tuple(ids)


def _has_weights(source: hub.ModelFiles) -> bool:
    with suppress(ShardwrightError):
        return source.on_hub or bool(source.weight_files())
    return False


def _read_config(source: hub.ModelFiles, trust_remote_code: bool, overrides: dict[str, Any]) -> Any:
    file = source.folder / source.config_name
    if not file.is_file() and (source.folder / "adapter_config.json").is_file():
        raise ShardwrightError(
            f"{source.name} has an adapter's config, and no adapter_model.safetensors; fetch it again"
        )
    if not file.is_file():
        raise ShardwrightError(f"{source.name} has no config.json; give the folder or hub id of a transformers model")
    try:
        place = source.folder if source.config_name == "config.json" else file
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, TypeError, KeyError, StrictDataclassError) as error:
        if "trust_remote_code" in str(error):
            raise ShardwrightError(
                f"{source.name} needs code from its own repository; read that code, then pass --trust-remote-code"
            ) from None
        raise ShardwrightError(f"{file} is not a config that transformers can use: {brief(error)}") from None
    # YaRN reads the length that the model was trained on, so it comes before any change to that.
    for name, value in sorted(overrides.items(), key=lambda item: not is_rope(item[0])):
        try:
            override(config, name, value)
        except (ValueError, TypeError, AttributeError, StrictDataclassError) as error:
            reason = brief(error.__cause__ or error)
            raise ShardwrightError(f"the config cannot take {name}={value!r} ({reason}); correct the value") from None
    if any(is_rope(name) and value is not None for name, value in overrides.items()):
        verify_rope(config)
    return config


def read_generation(source: hub.ModelFiles) -> Any:
    """Reads a folder's generation config, if it has one."""
    with suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(source.folder)
    return None
