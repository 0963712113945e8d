"""Compiles the device once for each release of torch, and gives the variables under which a process has it."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
ROOT = Path(__file__).parents[2]


@cache
def folder():
    """Holds the library, and the entry point by which torch finds it."""
    sources = b"".join(file.read_bytes() for file in sorted(SOURCES.iterdir()))
    digest = hashlib.sha256(sources + sysconfig.get_platform().encode()).hexdigest()[:12]
    built = ROOT / "build" / f"simulated-{version('torch')}-{digest}"
    entry_points = built / "simulated-0.dist-info" / "entry_points.txt"
    entry_points.parent.mkdir(parents=True, exist_ok=True)
    with (built / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry_points.exists():
            _compile(built / "libsimulated.so")
            entry_points.with_name("METADATA").write_text("Metadata-Version: 2.1\nName: simulated\nVersion: 0\n")
            entry_points.write_text("[torch.backends]\nsimulated = tests.simulated.plugin:load\n")
    return built


def _compile(target):
    torch = Path(find_spec("torch").origin).parent
    flags = f"-std=c++20 -O1 -w -shared -fPIC -I{torch}/include -L{torch}/lib -Wl,-rpath,{torch}/lib".split()
    command = [os.environ.get("CXX", "c++"), *flags, SOURCES / "device.cpp", "-lc10", "-ltorch_cpu", "-o", target]
    subprocess.run(command, check=True)


def environment(devices=4, memory=1 << 33):
    """For a host with that many devices, each of `memory` bytes."""
    path = [str(folder()), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "SIMULATED_LIBRARY": str(folder() / "libsimulated.so"),
        "SIMULATED_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
        "SIMULATED_MEMORY": str(memory),
        "PYTHONPATH": os.pathsep.join(path),
    }
