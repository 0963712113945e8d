"""Real training jobs, to be killed, stalled and spread over hosts."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest


def command(folder, out, *more):
    options = (
        f"--data random --length 16 --batch-size 2 --dtype float32 --schedule constant --warmup 0 --json --out {out}"
    )
    return ["-m", "shardwright", "train", str(folder), *options.split(), *map(str, more)]


@contextmanager
def running(*arguments, before=(), **options):
    arguments = [*before, sys.executable, *map(str, arguments)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            for member in [*ranks(process), process]:
                with suppress(psutil.Error):
                    member.kill()


def ranks(process):
    with suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    return []


def losses(out):
    """By step."""
    with suppress(FileNotFoundError):
        lines = (out / "metrics.jsonl").read_text().split("\n")[:-1]
        return {row["step"]: row["loss"] for row in map(json.loads, lines)}
    return {}


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def needs_namespaces(flags):
    try:
        subprocess.run(["unshare", flags, "ip", "link"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this machine does not let a user make namespaces")
