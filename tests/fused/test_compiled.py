"""Every kernel compiles for an A100, an H100 and a B200, at the sizes of published models."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright.kernels import triton as sources

pytestmark = pytest.mark.simulated


@pytest.mark.timeout(900)
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_every_kernel_compiles_with_no_spill_and_no_atomic_addition(arch):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.fused.compiling", str(arch)]
    found = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    files = Path(sources.__file__).parent.glob("*.py")
    every = {f"{file.stem}.{name}" for file in files for name in re.findall(r"(?m)^def ([a-z]\w+)", file.read_text())}
    assert {one["kernel"] for one in found} == every
    assert [one for one in found if one["STACK"] or one["LOCAL"] or one["atomic"]] == []
