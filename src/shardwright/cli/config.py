"""`--config`: a command's options from a file."""

from typing import Any

from shardwright.config.declaration import Options, option
from shardwright.errors import ShardwrightError
from shardwright.runtime import paths


class FileOptions(Options):
    """The flag that names a config file."""

    config: str | None = option(
        None, "A YAML or TOML file of these options. Those on the command line win.", metavar="FILE"
    )


def read(file: str, mistakes: list[str]) -> dict[str, Any]:
    """Reads a file's values by the options' names. A key may be written as its flag, and in either letter case."""
    from shardwright.runtime import documents

    content, values = documents.read(paths.given(file)), {}
    if not isinstance(content, dict):
        raise ShardwrightError(f"{file} must hold options and their values, such as `steps: 100`")
    for key, value in content.items():
        name = str(key).strip().lstrip("-").lower().replace("-", "_")
        if name in values:
            mistakes.append(f"{file} gives {name} twice; give it one value")
        elif name == "config":
            mistakes.append(f"{file} cannot name another config file; copy that one's options into it")
        values[name] = value
    return values
