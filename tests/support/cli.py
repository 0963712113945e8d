import json
import subprocess
import sys


def run(*args, status=0, **options):
    done = subprocess.run(
        [sys.executable, "-m", "shardwright", *map(str, args)], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def report(*args, **options):
    return json.loads(run(*args, "--json", **options).stdout)


def refusal(*args):
    """The one line that says why."""
    (line,) = [line for line in run(*args, status=2).stderr.splitlines() if line.startswith("error: ")]
    return line
