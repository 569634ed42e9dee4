"""Protection for training frameworks that own the loop.

An integration is one module and one entry in `registry.py`. It patches its framework so that the framework's loop does
what a hand-written one would: attach its state, mark its step, and draw its batches through `iterate`. All that it
needs from the worker is in `host.py`, and the import linter holds it to that.
"""
