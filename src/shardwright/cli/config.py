"""`--config`: a command's options from a file. Those on the command line win."""

import difflib
from typing import Annotated

from typer import Context, Option

from shardwright.errors import ShardwrightError
from shardwright.runtime import paths


def _read(context: Context, file: str | None) -> None:
    if file is None:
        return
    from shardwright.runtime import documents

    content = documents.read(paths.given(file))
    if not isinstance(content, dict):
        raise ShardwrightError(f"{file} must hold options and their values, such as `steps: 100`")
    names = {parameter.opts[0].lstrip("-").lower(): str(parameter.name) for parameter in context.command.params}
    repeated = {parameter.name for parameter in context.command.params if parameter.multiple}
    del names["config"]
    context.default_map = {}
    for key, value in content.items():
        flag = str(key).strip().lstrip("-").lower().replace("_", "-")
        if flag not in names:
            close = difflib.get_close_matches(flag, names, 1)
            raise ShardwrightError(
                f"{file} has the unknown option {key}; " + (f"did you mean {close[0]}?" if close else "see --help")
            )
        if names[flag] in context.default_map or isinstance(value, dict):
            raise ShardwrightError(f"{file} must give {flag} one value; mend it")
        if value is not None:
            # As text, so that a value is read exactly as on the command line.
            texts = list(map(str, value)) if isinstance(value, list) else [str(value)]
            context.default_map[names[flag]] = texts if names[flag] in repeated else ",".join(texts)


Config = Annotated[str | None, Option(help="A YAML or TOML file of these options.", callback=_read, is_eager=True)]
