import re
from pathlib import Path

import shardwright

SOURCE = Path(shardwright.__file__).parent


def offenders(pattern, *allowed):
    files = (file for file in SOURCE.rglob("*.py") if file.relative_to(SOURCE).as_posix() not in allowed)
    return [(file.name, found[0]) for file in files if (found := re.search(pattern, file.read_text()))]


def test_the_private_names_of_transformers_and_torch_are_each_used_from_one_file():
    assert offenders(r"(from|import) transformers\.\w", "families/internals.py") == []
    private = r"""\b(model|config|module|kind|torch|dist)\._(?!_|compute_device)\w+"""
    private += r"""|getattr\((model|config|module), ["']_(?!_)"""
    assert offenders(private, "families/internals.py", "runtime/private.py") == []
    assert offenders(private) != []


def test_no_source_file_imports_a_test_library():
    assert offenders(r"import (unittest|pytest)|from (unittest|pytest)", "jobs/quantize/prompts.py") == []
