"""Describes what this node would run, for the coordinator to compare with the job."""

import codecs
import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from samestep._agent.settings import AgentSettings
from samestep._protocol import clock, cluster, messages
from samestep._protocol.errors import UsageError
from samestep._protocol.program import Program


def with_program(settings: AgentSettings, accelerate_settings: Mapping[str, str]) -> AgentSettings:
    """Reads the script once, so that the workers run what the coordinator has compared."""
    name, *arguments = settings.command
    main_file = settings.main_file()
    try:
        # A program, or a module whose file only Python can find, is known by its name.
        source = main_file.read_bytes() if main_file else Path(name).name.encode(errors="replace")
    except OSError as error:
        raise UsageError(f"can't read the script {name!r} ({error.strerror}); check its permissions") from None
    program = Program(
        protocol=_describe_protocol(),
        script_name=name,
        script=_digest(source.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")),  # as Python reads it
        arguments=tuple(arguments),
        accelerate_config=_digest(repr(sorted(accelerate_settings.items())).encode()) if accelerate_settings else "",
    )
    is_kept = name.endswith(".py") and not settings.is_module and settings.uses_samestep()
    return replace(settings, program=program, source=source if is_kept else None)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _describe_protocol() -> str:
    kinds = {
        (kind.__name__, kind.__struct_encode_fields__)
        for module in (clock, cluster, messages)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, Struct)
    }
    return _digest(repr(sorted(kinds)).encode())
