"""Probes, and the rules that turn what they read into verdicts."""
