"""Keeps the code that a replacement runs again from damaging the user's files."""
