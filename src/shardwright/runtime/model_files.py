"""The exact names of the files that a loader takes for parts of a model. Any other file is the user's."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path

MODEL_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
CARD = "README.md"
ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates")
VOCABULARIES = (
    *"tokenizer.json tokenizer.model vocab.json vocab.txt merges.txt tekken.json tiktoken.model qwen.tiktoken".split(),
    *"spiece.model spm.model sentencepiece.model sentencepiece.bpe.model prophetnet.tokenizer emoji.json".split(),
    *(f"tokenizer.model.v{version}" for version in ("1", "2", "3", "7", "7m1")),
)
TOKENIZER = (*VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *TEMPLATES)
PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
FORMAT = ("recipe.yaml", "quantize_config.json", "hf_quant_config.json")  # that describe a quantized model's
DESCRIPTIONS = ("config.json", "generation_config.json", *PROCESSOR, *FORMAT, "quantization_report.json")
_WITH_CODE = ("config.json", "tokenizer_config.json", *PROCESSOR)


def is_weights(name: str) -> bool:
    """Whether a file of this name belongs to a model's weights, or to an adapter."""
    return bool(MODEL_WEIGHTS.fullmatch(name)) or name in ADAPTER


def is_loaded(name: str) -> bool:
    """Whether a loader would take a file of this name for a part of a model."""
    return is_weights(name) or name in TOKENIZER or name in DESCRIPTIONS


def companions(folder: Path) -> list[str]:
    """Lists the files of the folder's tokenizer and processor, as relative paths."""
    names = [*TOKENIZER, *PROCESSOR]
    names += [f"{file.parent.name}/{file.name}" for file in folder.glob("additional_chat_templates/*.jinja")]
    return [name for name in names if (folder / name).is_file()]


def tokenizer_template(folder: Path) -> object:
    """Returns the chat template of the folder's tokenizer. Its processor may have another, in chat_template.json."""
    with suppress(OSError):
        return (folder / "chat_template.jinja").read_text("utf-8")
    with suppress(OSError, ValueError, KeyError):
        return json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    return None


def own_code(folder: Path) -> list[str]:
    """Lists a model's remote code: the modules in its configs' `auto_map`, their imports, and the files that they name.

    The code is parsed and never run. A tokenizer's class is where the name of an unusual vocabulary file stands.
    """
    present = {file.name for file in folder.glob("*") if file.is_file()}
    waiting, found = list[str](), list[str]()
    for config in present.intersection(_WITH_CODE):
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            classes = json.dumps(json.loads((folder / config).read_bytes()).get("auto_map"))
            waiting += [f"{module}.py" for module in re.findall(r"(\w+)\.\w+\"", classes)]
    while waiting:
        if (name := waiting.pop()) in found or name not in present or is_loaded(name):
            continue
        found.append(name)
        with suppress(OSError, ValueError, SyntaxError, RecursionError):
            for node in ast.walk(ast.parse((folder / name).read_bytes() if name.endswith(".py") else "")):
                if isinstance(node, ast.ImportFrom) and node.level == 1:
                    modules = [node.module] if node.module else [alias.name for alias in node.names]
                    waiting += [f"{module}.py" for module in modules]
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    waiting.append(node.value)
    return found
