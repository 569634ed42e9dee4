"""What a node would run. A node that would run something else than the job must not get one of its ranks."""

from msgspec import Struct


class Program(Struct, frozen=True):
    """Of one node, as its agent found it at its start."""

    protocol: str = ""  # a digest of samestep's messages, since two checkouts may have one version number
    script_name: str = ""  # only for messages: its path may differ between nodes
    script: str = ""  # a digest of the main file
    arguments: tuple[str, ...] = ()
    accelerate_config: str = ""  # a digest of the settings from --accelerate-config, or "" without that flag


class JobProgram(Struct, frozen=True):
    """What the job's first nodes had in common. The lease stores it, so it has digests of arguments and no values."""

    protocol: str
    script: str
    accelerate_config: str
    arguments: dict[str, str] = {}  # by place, as in "--lr 1" for the first word after --lr
    free_places: tuple[str, ...] = ()  # where the first nodes differed
