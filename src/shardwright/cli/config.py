"""`--config`: a command's options from a file."""

from typing import Any

from shardwright.cli.translate import axolotl, llamafactory
from shardwright.cli.translate.keys import Keys, Translation
from shardwright.config.declaration import Options, option
from shardwright.config.train import TrainOptions, replaced_by
from shardwright.errors import ShardwrightError
from shardwright.runtime import documents, paths
from shardwright.runtime.logs import log


class FileOptions(Options):
    """The flag that names a config file."""

    config: str | None = option(
        None,
        "A YAML or TOML file of these options, or a config of axolotl or LlamaFactory. The command line wins.",
        metavar="FILE",
    )
    dry_run: bool = option(False, "Print the run as a command, and do not start it.")
    written_for: str | None = option(None, "The tool whose config that is, if it is not ours.", command_line="absent")


def merged(file: str, given: dict[str, Any], mistakes: list[str]) -> dict[str, Any]:
    """Returns a file's options with those of the command line, which win. The file may be another tool's."""
    content = documents.read(paths.given(file))
    if not isinstance(content, dict):
        raise ShardwrightError(f"{file} must hold options and their values, such as `steps: 100`")
    tool = next((tool for tool in (axolotl, llamafactory) if tool.SIGN in content), None)
    values = _own(file, content, mistakes) if tool is None else _translated(tool, file, content, given, mistakes)
    replaced = replaced_by(given) | ({"resume", "resume_from"} if given.get("overwrite") else set())
    values = {name: value for name, value in values.items() if name not in replaced} | given
    for name, one in TrainOptions.declared().items() if tool else ():  # the other tools pass over these
        for either in one.needs.split() if name in values and name not in given else ():
            if not any(map(values.get, either.split("|"))) and values.pop(name, None):
                needed = " or ".join(TrainOptions.declared()[other].flag for other in either.split("|"))
                log.info(f"{file} asks for {one.flag}, which has no effect without {needed}")
    return values | ({"written_for": tool.TOOL} if tool else {})


def _translated(
    tool: Any, file: str, content: dict[Any, Any], given: dict[str, Any], mistakes: list[str]
) -> dict[str, Any]:
    tool.translate(Keys(content, result := Translation(tool.TOOL, paths.given(file), given)))
    idle = [f"  {', '.join(dict.fromkeys(keys))}: {why}" for why, keys in result.idle.items()]
    idle = [f"These keys of {file} have no effect here:", *idle] if idle else []
    if result.refused:
        count = len(result.refused)
        mistakes += [f"{file} is a config of {tool.TOOL}, and {count} of its keys cannot be honoured:"]
        mistakes += [*(f"  {line}" for line in result.refused), *idle]
    elif idle:
        log.info("\n".join(idle))
    return result.values


def _own(file: str, content: dict[Any, Any], mistakes: list[str]) -> dict[str, Any]:
    """A key may be written as its flag, and in either letter case."""
    values = {}
    for key, value in content.items():
        name = str(key).strip().lstrip("-").lower().replace("-", "_")
        if name in values:
            mistakes.append(f"{file} gives {name} twice; give it one value")
        elif name == "config":
            mistakes.append(f"{file} cannot name another config file; copy that one's options into it")
        values[name] = value
    return values
