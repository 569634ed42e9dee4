# Stored checkpoints name lines of this file, so no line may move.
"""TorchTitan 0.2.2 imports this, which gives it a Llama 4 that is small enough to store."""

import titan_plugin  # noqa: F401
from torchtitan.models import llama4
from torchtitan.models.moe import MoEArgs

llama4.llama4_args["small"] = llama4.TransformerModelArgs(
    dim=8, n_layers=2, n_heads=2, vocab_size=16, multiple_of=8, moe_args=MoEArgs(num_experts=2)
)
