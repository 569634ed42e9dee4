"""What each Xid calls for, after NVIDIA's catalogue."""

import re
from collections.abc import Mapping

from samestep._agent.health.readings import XidEntry
from samestep._protocol.health import Action

_MEANINGS = {
    Action.LEAVE: {
        46: "the GPU stopped processing", 48: "double-bit ECC error", 62: "micro-controller halt",
        64: "row remapping failed", 79: "the GPU has fallen off the bus", 95: "uncontained memory error",
        109: "context switch timeout", 110: "security fault", 119: "GSP timeout", 120: "GSP error",
        136: "link training failed", 140: "unrecovered ECC error", 143: "GPU initialization error",
        155: "NVLink error", 156: "resource retirement", 158: "fatal timeout",
        54: "auxiliary power is not connected", 151: "key rotation error", 167: "fatal PCIe timeout",
        169: "micro-controller halt",
    },
    Action.MOVE: {
        63: "a row was remapped", 74: "NVLink error", 92: "high rate of single-bit ECC errors",
        159: "CHI non-data error",
    },
    Action.RESTART: {
        8: "the GPU stopped processing", 11: "invalid push buffer", 13: "graphics engine exception",
        25: "invalid push buffer", 31: "memory page fault", 32: "invalid push buffer", 94: "contained memory error",
        69: "graphics engine class error", 80: "corrupted data sent to the GPU",
        **dict.fromkeys([39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)], "copy engine error"),
        **dict.fromkeys([60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139], "video or image engine error"),
    },
    Action.IGNORE: {
        14: "channel error", 43: "a process's own fault", 45: "clean-up after an earlier error",
        93: "InfoROM wear limit", 121: "corrected C2C error", 137: "NVLink privilege error",
        37: "firmware error", 38: "firmware error", 44: "fault in a context switch", 66: "illegal access by the driver",
        67: "illegal access by the driver", 106: "test message", 107: "test message", 141: "CUDA fast path error",
        152: "DLA error", 153: "DLA timeout", 154: "the driver's recovery action has changed",
        157: "resource retirement failed", 160: "channel retirement", 161: "channel retirement failed",
        171: "details of an Xid 48", 172: "details of an Xid 48",
    },
}  # fmt: skip
_BY_CODE = {code: (action, meaning) for action, codes in _MEANINGS.items() for code, meaning in codes.items()}
_NVLINK_ERRORS = range(144, 151)
_RECOVERY_ACTION = 154
_FATAL = re.compile(r"(?<!non[- ])\bfatal\b", re.IGNORECASE)


def name(entry: XidEntry) -> str:
    return f"{'SXid' if entry.is_switch else 'Xid'} {entry.code}"


def classify(entry: XidEntry, overrides: Mapping[int, Action]) -> tuple[Action, str]:
    action, meaning = _look_up(entry)
    return overrides.get(entry.code, action), meaning


def _look_up(entry: XidEntry) -> tuple[Action, str]:
    is_fatal = bool(_FATAL.search(entry.text))
    if entry.is_switch or entry.code in _NVLINK_ERRORS or (entry.code == 74 and is_fatal):
        what = "NVSwitch error" if entry.is_switch else "NVLink error"
        return (Action.LEAVE, f"fatal {what}") if is_fatal else (Action.IGNORE, what)
    asked = re.search(r"to 0x(\w+) ?\(([^)]*)\)", entry.text)
    if entry.code == _RECOVERY_ACTION and asked:
        if not asked[1].strip("0"):
            return Action.IGNORE, "the driver no longer asks for a recovery"
        return Action.MOVE if "P2P" in asked[2] else Action.LEAVE, f"the driver asks for: {asked[2]}"
    return _BY_CODE.get(entry.code, (Action.IGNORE, "unknown to samestep"))
