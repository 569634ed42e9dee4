"""Turns the bytes of a user's file into text."""

import webencodings


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 where a byte order mark says so. Bytes that fit neither become U+FFFD."""
    text: str = webencodings.decode(data, "utf-8")[0]
    return text


def piecewise_decoder() -> webencodings.IncrementalDecoder:
    """As `decode`, for a file that is read in pieces."""
    return webencodings.IncrementalDecoder("utf-8")
