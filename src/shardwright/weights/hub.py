"""Finds a model's files, in a folder or on the hub."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import filter_repo_objects

from shardwright.errors import ShardwrightError, brief, some
from shardwright.runtime import model_files, paths
from shardwright.runtime.logs import log

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# What is fetched besides the weights. A model's own code may name a vocabulary file as it likes.
EMBEDDING_MODULES = "modules.json"  # which marks a model of sentence-transformers
DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    EMBEDDING_MODULES,
)
COMPANIONS = (*model_files.TOKENIZER, *model_files.PROCESSOR, "additional_chat_templates/*")
CODE = ("*.py", "*.model", "*.tiktoken", "*vocab*", "tokenizer*")


class _Unreached(ShardwrightError):
    pass


@dataclass(frozen=True)
class ModelFiles:
    """A model's or an adapter's files: a local folder, or a snapshot in the hub's cache."""

    name: str
    folder: Path
    on_hub: bool = False
    config_name: str = "config.json"
    access: dict[str, Any] = field(default_factory=dict, repr=False)  # a token or a cache, for the hub

    def weight_files(self) -> list[Path]:
        """Lists the files with the model's weights, and downloads them if need be."""
        unreached = None
        for name in WEIGHT_FILES:
            try:
                found = self._file(name)
            except _Unreached as error:  # the cache may have another kind
                found, unreached = None, unreached or error
            if found:
                return shards_of(found, self._file)
        if unreached:
            raise unreached
        for pattern in ("*.index.json", "*.safetensors"):  # under a name of the user's own
            only = list(self.folder.glob(pattern))
            if not self.on_hub and len(only) == 1 and "-of-" not in only[0].name and "adapter" not in only[0].name:
                return shards_of(only[0])
        raise ShardwrightError(
            f"{self.name} has none of {', '.join(WEIGHT_FILES)}; to start from the config alone, "
            "ask for random weights "
            "(--random-init, or random_init=True)"
        )

    def has_model(self) -> bool:
        """Whether it holds a whole model. It may download the weights to find out."""
        return (self.folder / "config.json").is_file() and any(map(self._file, WEIGHT_FILES))

    def adapter_file(self) -> Path | None:
        """Returns the file with an adapter's weights, or None if it holds no adapter. It downloads it if need be."""
        if not (self.folder / "adapter_config.json").is_file():
            return None
        return self._file("adapter_model.safetensors") or self._file("adapter_model.bin")

    def _file(self, name: str) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.on_hub:
            with _explained(self.name), suppress(hub_errors.RemoteEntryNotFoundError):
                return Path(hub.hf_hub_download(self.name, name, revision=self.folder.name, **self.access))
        return None


def shards_of(file: Path, fetch: Callable[[str], Path | None] | None = None) -> list[Path]:
    """Lists the files that an index names, or else the file itself."""
    if file.suffix != ".json":
        return [file]
    try:
        names = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ShardwrightError(f"{file} is not an index of weight files ({brief(error)}); fetch it again") from None
    if outside:
        raise ShardwrightError(
            f"{file} names {outside[0]}, which is outside its folder; put the shards beside the index"
        )
    for name in names:
        if not (fetch(name) if fetch else (file.parent / name).is_file()):
            raise ShardwrightError(
                f"{file.parent / name} is missing, though {file.name} names it; fetch that shard again"
            )
    return [file.parent / name for name in names]


def locate(
    model: str | Path, revision: str | None = None, code: bool = False, access: dict[str, Any] | None = None
) -> ModelFiles:
    """Resolves a folder, a config file or a hub id to a model's files. From the hub it fetches all but the weights."""
    name, path = str(model), paths.given(model)
    if path.is_dir():
        return ModelFiles(name, path.absolute())
    if path.is_file():
        if path.suffix != ".json":
            raise ShardwrightError(f"{name} is a file; name the model's folder, which holds config.json")
        return ModelFiles(name, path.parent.absolute(), config_name=path.name)
    if isinstance(model, Path) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ShardwrightError(f"the folder {name} does not exist; give a model's folder or its hub id")
    patterns = [model_files.CARD, *DESCRIPTIONS, *COMPANIONS, *(CODE if code else ())]
    with _explained(name):
        folder = _snapshot(name, patterns, revision, **(access or {}))
    return ModelFiles(name, folder, on_hub=True, access=access or {})


def _snapshot(name: str, patterns: list[str], revision: str | None = None, **access: Any) -> Path:
    """The cache's folder with the files of one commit that match."""
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns, **access))
    except hub_errors.LocalEntryNotFoundError as error:
        # A mirror may list a branch's files and not a commit's. transformers needs no list, and loads from those.
        if not isinstance(error.__cause__, hub_errors.HfHubHTTPError):
            return _cached(name, patterns, error, access)
        listed, folder = hub.list_repo_files(name, revision=revision, token=access.get("token")), None
        for file in filter_repo_objects(listed, allow_patterns=patterns):
            folder = Path(hub.hf_hub_download(name, file, revision=revision, **access)).parents[file.count("/")]
            revision = folder.name
        if folder is None:
            raise
        return folder


def _cached(name: str, patterns: list[str], error: Exception, access: dict[str, Any]) -> Path:
    """With no hub to ask, takes a snapshot that `from_pretrained` left incomplete, if text needs nothing more."""
    if not hasattr(error, "snapshot_path"):
        raise error
    folder = Path(error.snapshot_path)
    listed = hub.get_cached_repo_tree(name, revision=folder.name, cache_dir=access.get("cache_dir"))
    wanted = filter_repo_objects((entry.path for entry in listed), allow_patterns=patterns)
    lacking = {file for file in wanted if not (folder / file).exists()}
    has_tokenizer = any((folder / file).exists() for file in model_files.VOCABULARIES)
    needed = {*DESCRIPTIONS, *(("tokenizer_config.json", "chat_template.jinja") if has_tokenizer else ())}
    if lacking & needed - {"hf_quant_config.json"}:
        raise error
    if unread := sorted(lacking & {*model_files.PROCESSOR, "chat_template.json"}):
        log.warning(f"the cache of {name} lacks {some(unread)}, which text does not need; a save will lack it too")
    return folder


def weights_at(path: str | Path) -> list[Path]:
    """Lists the weight files of a file, an index, a folder or a hub id."""
    file = paths.given(path)
    if file.is_file():
        return shards_of(file)
    if file.suffix in (".safetensors", ".bin", ".json", ".pt", ".pth") and not file.is_dir():
        raise ShardwrightError(f"the file {path} does not exist; give a weight file, an index, a folder or a hub id")
    return locate(path).weight_files()


def locate_cached(name: str) -> Path | None:
    """Finds the folder that `from_pretrained` loaded a model from, without touching the network."""
    if name and Path(name).is_dir():
        return Path(name).absolute()
    with suppress(ValueError):
        if isinstance(found := hub.try_to_load_from_cache(name, "config.json"), str):
            return Path(found).parent
    return None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise ShardwrightError(
            f"{name} is gated; accept its terms at huggingface.co/{name}, then run `hf auth login`"
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise ShardwrightError(f"{name} has no such revision; check the branch, tag or commit") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise ShardwrightError(
            f"{name} is neither a folder nor a model on the hub; check the name, "
            "or run `hf auth login` if it is private"
        ) from None
    except hub_errors.LocalEntryNotFoundError:
        raise _Unreached(
            f"the hub cannot be reached, and {name} is neither a folder nor whole in its cache; check the network and "
            "HF_HUB_OFFLINE, or give the model's folder"
        ) from None
    except (OSError, hub_errors.HTTPError) as error:
        raise ShardwrightError(
            f"{name} is not a folder, and could not be fetched from the hub ({brief(error)}); "
            "check the name, the network and the free space of the cache"
        ) from None
