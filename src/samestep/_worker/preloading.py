"""What a spare can do ahead without running the script.

Running the script once as any rank would warm more. But what it left in libraries' globals, a rank or a group, would
reach the real run unseen.
"""

import sys
from contextlib import suppress

_BLOCK_BYTES = 30 << 20
# Answers that torch works out once in each process, and that hold for any rank.
_COMPILER_TABLES = (
    ("torch.overrides", "get_overridable_functions"),
    ("torch._inductor.codecache", "torch_key"),
    ("torch._inductor.cpu_vec_isa", "valid_vec_isa_list"),
)


def fill_compiler_tables() -> None:
    if "torch._inductor.compile_fx" in sys.modules:
        for module, function in _COMPILER_TABLES:
            with suppress(Exception):  # torch will meet the same error, if it needs the answer
                getattr(sys.modules[module], function)()


def touch_heap() -> None:
    """Spares the first steps their page faults. Once glibc has freed a block, it keeps up to twice that for reuse."""
    bytearray(_BLOCK_BYTES)
    [b"1" * (_BLOCK_BYTES - (1 << 20)) for _ in range(2)]
