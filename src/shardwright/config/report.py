"""The options of `report`."""

from dataclasses import MISSING

from shardwright.config import shared
from shardwright.config.declaration import Options, option


class ReportOptions(Options):
    """The options of `shardwright report`."""

    runs: list[str] = option(MISSING, "The --out of each run.", command_line="argument")
    out: str | None = option(
        None,
        "The page. By default a run's own report.html, or for several, comparison.html.",
        parse=shared.out_path,
        metavar="FILE.html",
    )
    overwrite: bool = option(False, "Replace that file even if it is not one of our reports.")
