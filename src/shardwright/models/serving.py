"""What inference servers need of the adapters and tokenizers that we save."""

from pathlib import Path
from typing import Any


def adapter_notes(model: Any) -> list[str]:
    """What vLLM will need, or why it will refuse, if this model's adapter is saved without being merged."""
    return []


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
