"""Tells a URL from a path, and keeps its credentials out of messages."""

import re
from urllib.parse import unquote

_URL = re.compile(r"[\w+.:-]+://")
_USER = re.compile(r"(?<=://).*@")  # up to the last @, because a secret key may have a slash
_QUERY = re.compile(r"\?.*")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def without_credentials(location: str) -> str:
    return _QUERY.sub("", _USER.sub("", location)) if is_url(location) else location


def scrub(text: str, location: str) -> str:
    """Removes the location's credentials from a library's error message."""
    if not is_url(location):
        return text
    users = [found.removesuffix("@") for found in _USER.findall(location)]
    queries = [found.removeprefix("?") for found in _QUERY.findall(_USER.sub("", location))]
    parts = [part for user in users for part in re.split("[:/]", user)]
    parts += [pair.partition("=")[2] for query in queries for pair in query.split("&")]
    hidden = {*users, *queries, *(part for part in parts if len(part) > 3)}
    for secret in sorted(filter(None, {*hidden, *map(unquote, hidden)}), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
