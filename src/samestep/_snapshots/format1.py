"""All that it takes to read checkpoint format 1, which differs from format 2 in the names below."""

from samestep._snapshots import stored_names

_PICKLE_MODULE = "samestep._state.freezing"


def pickled_name(module: str, name: str) -> tuple[str, str]:
    """The module and name in format 2 of a global in a pickle."""
    if module == _PICKLE_MODULE:
        return stored_names.__name__, name.removeprefix("_")
    return module, name


def loader_site(function: str, line: int) -> str:
    """Format 1 told DataLoaders apart by the line that created them."""
    return f"{function}:{line}"
