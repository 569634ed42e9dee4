"""With this folder on PYTHONPATH, every process that imports torch has the simulated GPU."""

import simgpu_torch

simgpu_torch.install()
