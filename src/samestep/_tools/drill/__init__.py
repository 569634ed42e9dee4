"""Runs a script with and without failures, and compares the two."""
