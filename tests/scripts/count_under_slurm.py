"""Takes its place from Slurm's variables, and from a library that reads them as it is imported."""

import os
import runpy
from pathlib import Path

import outcome
import slurm_library

import samestep  # noqa: F401

theirs = [os.environ[f"SLURM_{name}"] for name in ("PROCID", "LOCALID", "NODEID", "NTASKS")]
outcome.log("place", *theirs, slurm_library.RANK)
runpy.run_path(str(Path(__file__).with_name("count.py")))
