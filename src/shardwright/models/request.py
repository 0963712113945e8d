"""What every job is told about its model. It imports nothing heavy, so that a launching process can make one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    model: str
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
