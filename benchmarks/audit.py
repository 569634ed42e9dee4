"""What it costs to follow a script's unattached state: the baseline once, a capture four times a step, and an audit."""

import argparse
import time
from statistics import median

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.figures import print_table, spread
from samestep._snapshots.device_reads import DeviceReads
from samestep._worker.state.registry import Registry
from samestep._worker.state.unattached.audit import Audit
from samestep._worker.state.unattached.changes import Changes

STEPS = 100_000


def llama(layers):
    """With as many modules and tensors as a large model has. Their size does not matter here."""
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=layers, num_attention_heads=2
        )
    )


def cpu_ms(action, repeats):
    times = []
    for _ in range(repeats):
        began_at = time.thread_time()
        action()
        times.append(1e3 * (time.thread_time() - began_at))
    return times


def measure(layers, has_reference):
    model = llama(layers)
    reference = llama(layers) if has_reference else None
    registry = Registry({"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    losses = []
    count = 0

    def step():
        nonlocal count
        count += 1
        losses.append(count / 3)
        return model, reference

    baseline = cpu_ms(lambda: Changes(registry, {"step": step}, print), 5)
    changes = Changes(registry, {"step": step}, print)
    audit = Audit(changes, print)
    for _ in range(100):
        step()
    captures = cpu_ms(lambda: changes.capture(DeviceReads(), []), 50)
    audits = cpu_ms(audit.run, 9)
    count_of_audits = sum(map(Audit.is_due, range(STEPS)))
    return [
        f"{layers} layers" + ", and a frozen copy" * has_reference,
        str(len(list(model.modules())) * (1 + has_reference)),
        *(spread(times, digits=2) for times in (baseline, captures, audits)),
        f"{median(audits) * count_of_audits / (STEPS * 200):.4%}",
    ]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    heads = ["Llama", "Modules", "Baseline, ms", "Capture, ms", "Audit, ms", "Audits in 100,000 steps of 200 ms"]
    print_table(heads, (measure(*case) for case in [(4, False), (80, False), (80, True)]))


if __name__ == "__main__":
    main()
