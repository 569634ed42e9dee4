"""Capturing, restoring and copying what a script has attached."""
