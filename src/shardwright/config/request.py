"""What every job is told about its model. It imports nothing heavy, so that a launching process can make one."""

from dataclasses import dataclass

QLORA_RANK = 16  # where --qlora comes without --lora


@dataclass(frozen=True)
class Request:
    model: str
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Tuning:
    """The options that ask for new LoRA adapters."""

    rank: int | None = None
    targets: str | None = None
    qlora: bool = False
    alpha: float | None = None

    @property
    def words(self) -> list[str]:
        """On a command line."""
        options = {"--lora": self.rank, "--lora-targets": self.targets}
        words = [word for flag, value in options.items() if value for word in (flag, str(value))]
        return [*words, "--qlora"] if self.qlora else words
