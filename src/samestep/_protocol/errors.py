"""Errors whose text is meant for the user: each names a cause and a cure."""


class SamestepError(RuntimeError):
    """Something that trying again would not repair."""


class AttachError(TypeError):
    """`samestep.attach` was given something that it can't protect."""


class UsageError(SamestepError):
    """A wrong command line. The exit status is 2."""
