"""Chat formats that `--chat-template` takes by name."""

from typing import NamedTuple


class Format(NamedTuple):
    """A template, or else a family's: a text that its templates have, and a model that has one."""

    template: str = ""
    marker: str = ""
    model: str = ""


def _plain(first: str, opening: str, after_role: str, ending: str, trims: bool = False) -> Format:
    turn = f"{opening!r} + message.role + {after_role!r} + (message.content{' | trim' * trims}) + {ending!r}"
    asking = f"{{% if add_generation_prompt %}}{{{{ {opening + 'assistant' + after_role!r} }}}}{{% endif %}}"
    return Format(f"{first}{{% for message in messages %}}{{{{ {turn} }}}}{{% endfor %}}{asking}")


FORMATS = {
    "chatml": _plain("", "<|im_start|>", "\n", "<|im_end|>\n"),
    "llama3": _plain("{{ bos_token }}", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", trims=True),
    "gemma3": Format(marker="<start_of_turn>", model="google/gemma-3-4b-it"),
    "gemma4": Format(marker="<|turn>", model="google/gemma-4-E2B-it"),
    "qwen2.5": Format(marker="<|im_start|>", model="Qwen/Qwen2.5-0.5B-Instruct"),
    "qwen3": Format(marker="<|im_start|>", model="Qwen/Qwen3-8B"),
    "qwen3.5": Format(marker="<|im_start|>", model="Qwen/Qwen3.5-9B"),
}
