"""python -m tests.simulated [--devices N] COMMAND ...: runs any command on a host with simulated accelerators."""

import argparse
import os

from tests.simulated import build

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--devices", type=int, default=4)
parser.add_argument("command", nargs=argparse.REMAINDER)
asked = parser.parse_args()
if not asked.command:
    parser.error("give a command, such as: shardwright check")
os.execvpe(asked.command[0], asked.command, os.environ | build.environment(asked.devices))
