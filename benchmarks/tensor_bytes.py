"""Runs any command with its CPU tensors counted, and capped. The command's own code is left as it is."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness


def measure(command: Sequence[object], folder: Path, cap: int = sys.maxsize) -> tuple[int, harness.Run | None]:
    """The most live tensor bytes in one of its processes, and the run, unless the cap ended it."""
    library = folder / "tensor_bytes.so"
    if not library.exists():
        subprocess.run(
            ["c++", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".cpp")], check=True
        )
    with tempfile.TemporaryDirectory(dir=folder) as peaks:

        def peak() -> int:
            return max((int.from_bytes(f.read_bytes(), sys.byteorder) for f in Path(peaks).iterdir()), default=0)

        counting = {"LD_PRELOAD": str(library), "TENSOR_PEAKS": peaks, "TENSOR_CAP": str(cap)}
        try:
            run = harness.equipped(command, **counting)
        except RuntimeError:
            if peak() <= cap:
                raise
            return peak(), None
        if not peak():
            raise RuntimeError("no tensor was counted: this build of torch does not let its allocator be replaced")
        return peak(), run
