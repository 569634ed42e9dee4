"""Checkpoints: the ranks' snapshot stores, written to disk and read back."""
