"""Framed, authenticated connections."""
