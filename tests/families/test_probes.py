import os
import subprocess
import sys

import pytest

from tests.support import tiny

KERNEL = """
def causal_conv1d_fn(x, *args, **kwargs):
    raise RuntimeError("Expected x.is_cuda() to be true")
"""


@pytest.mark.thorough
def test_a_hybrid_is_probed_without_the_gpu_kernels_that_are_installed(tmp_path):
    """Newer releases of transformers look at the device themselves. `make test-versions` has one that does not."""
    (tmp_path / "causal_conv1d.py").write_text(KERNEL)
    tiny.model("mamba").save_pretrained(tmp_path / "model")
    program = "import sys, shardwright as sw; sw.load(sys.argv[1]); assert 'causal_conv1d' in sys.modules"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "model"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
