"""The coordinator's decisions. No I/O, clock or randomness."""
