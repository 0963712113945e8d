"""transformers' `Trainer` for a parallelized model. tests/trainer pins the `Trainer` methods that it overrides."""

from shardwright.errors import ShardwrightError

try:
    import accelerate  # noqa: F401
except ImportError:
    raise ShardwrightError("sw.Trainer needs accelerate, as transformers' does; run pip install accelerate") from None

from shardwright.trainer.trainer import Trainer

__all__ = ["Trainer"]
