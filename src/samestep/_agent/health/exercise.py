"""The process that puts one device to work: `cpu` or `cuda`, and perhaps `quick`. It prints JSON."""

import sys
import time

import msgspec
import torch

from samestep._agent.health.readings import CheckResult

_BLOCK_BYTES = 64 << 20
_PATTERNS = (0x55555555, ~0x55555555)


def compute(device: torch.device, rounds: int) -> CheckResult:
    """Products of small whole numbers are exact in every type, and integer arithmetic on the host can verify them."""
    generator = torch.Generator().manual_seed(0)
    size = 512 if device.type == "cpu" else 4096
    inner = 256
    types = (torch.float32, torch.float64) if device.type == "cpu" else (torch.float32, torch.float16, torch.bfloat16)
    for dtype in types * rounds:
        left = torch.randint(-1, 2, (size, inner), generator=generator)
        right = torch.randint(-1, 2, (inner, size), generator=generator)
        weights = torch.randint(1, 1 << 20, (size,), generator=generator)
        product = (left.to(device, dtype) @ right.to(device, dtype)).cpu()
        whole = product.long()
        has_wrong_sum = whole @ weights != left @ (right @ weights)
        has_fraction = (whole != product).any(1)
        rows = int((has_wrong_sum | has_fraction).sum())
        if rows:
            return CheckResult("compute", False, f"a product in {dtype} has wrong values in {rows} of {size} rows")
    return CheckResult("compute", True, f"{len(types) * rounds} matrix products are right")


def memory(device: torch.device, blocks: int) -> CheckResult:
    """Each word gets its own value, so that a bad address line shows too."""
    words = torch.arange(_BLOCK_BYTES // 4, dtype=torch.int32, device=device)
    held = [torch.empty_like(words) for _ in range(blocks)]
    wrong = 0
    for pattern in _PATTERNS:
        for index, block in enumerate(held):
            torch.bitwise_xor(words, pattern + index, out=block)
        wrong += sum(int((block ^ (pattern + index) != words).count_nonzero()) for index, block in enumerate(held))
    return CheckResult("memory", not wrong, f"{wrong} words of {blocks * _BLOCK_BYTES >> 20} MiB read back wrong")


def bandwidth(device: torch.device) -> CheckResult:
    source = torch.ones(_BLOCK_BYTES * (1 if device.type == "cpu" else 8), dtype=torch.uint8, device=device)
    target = torch.zeros_like(source)
    best_s = float("inf")
    for _ in range(8):
        began = time.perf_counter()
        target.copy_(source)[-1].item()  # which waits for a GPU
        best_s = min(best_s, time.perf_counter() - began)
    gb_s = round(2 * source.nbytes / best_s / 1e9, 2)
    return CheckResult("bandwidth", True, f"{gb_s} GB/s within its memory", gb_s)


def _exercise(device: torch.device, is_quick: bool) -> list[CheckResult] | str:
    """Returns the results, or why the device can't be tested."""
    if device.type == "cuda" and not torch.backends.cuda.is_built():
        return "this torch has no CUDA"
    try:
        blocks = 2 if is_quick or device.type == "cpu" else int(0.8 * torch.cuda.mem_get_info()[0]) // _BLOCK_BYTES
        return [compute(device, 1 if is_quick else 8), memory(device, max(1, blocks)), bandwidth(device)]
    except RuntimeError as error:
        if any(words in str(error) for words in ("out of memory", "busy or unavailable")):
            return "another process is using one"
        raise


if __name__ == "__main__":
    print(msgspec.json.encode(_exercise(torch.device(sys.argv[1]), "quick" in sys.argv)).decode())
