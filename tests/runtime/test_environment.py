import subprocess
import sys

# Like Triton 3.9, it is in a cycle, and notices whether it is ever collected.
TRITON = """
import os

class Bindings:
    def __del__(self, write=os.write):
        write(1, b"collected")

bindings = Bindings()
bindings.itself = bindings
"""


def test_tritons_objects_are_collected_at_exit(tmp_path):
    (tmp_path / "triton.py").write_text(TRITON)
    code = "from shardwright.runtime.environment import importing\nwith importing(): import triton"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).stdout == b"collected"
