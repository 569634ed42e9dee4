"""Describes what this node would run, for the coordinator to compare with the job."""

import codecs
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from samestep._agent.settings import AgentSettings
from samestep._protocol import clock, cluster, messages
from samestep._protocol.errors import UsageError
from samestep._protocol.program import Program


def describe_program(settings: AgentSettings, accelerate_settings: Mapping[str, str]) -> Program:
    name, *arguments = settings.command
    accelerate_config = _digest(repr(sorted(accelerate_settings.items())).encode()) if accelerate_settings else ""
    return Program(_describe_protocol(), name, _digest(_read_script(settings)), tuple(arguments), accelerate_config)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _read_script(settings: AgentSettings) -> bytes:
    """A program, or a module whose file only Python can find, is known by its name."""
    source = settings.main_file()
    if source is None:
        return Path(settings.command[0]).name.encode(errors="replace")
    try:
        text = source.read_bytes()
    except OSError as error:
        raise UsageError(f"can't read the script {source} ({error.strerror}); check its permissions") from None
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")  # as Python reads it


def _describe_protocol() -> str:
    kinds = {
        (kind.__name__, kind.__struct_encode_fields__)
        for module in (clock, cluster, messages)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, Struct)
    }
    return _digest(repr(sorted(kinds)).encode())
