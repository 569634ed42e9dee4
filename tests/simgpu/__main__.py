"""Runs a command with simulated GPUs."""

import argparse
import os

from tests.simgpu import environment

parser = argparse.ArgumentParser(prog="python -m tests.simgpu", description=__doc__)
parser.add_argument("--gpus", type=int, default=1)
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
os.execvpe(options.program, [options.program, *options.arguments], os.environ | environment(options.gpus))
