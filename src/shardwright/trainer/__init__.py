"""transformers' `Trainer` for a laid-out model. tests/trainer pins the methods of theirs that it overrides."""

from shardwright.errors import ShardwrightError

try:
    import accelerate  # noqa: F401
except ImportError:
    raise ShardwrightError("sw.Trainer needs accelerate, as transformers' does; run pip install accelerate") from None

from shardwright.trainer.trainer import Trainer

__all__ = ["Trainer"]
