"""Makes a worker reuse an early capture of its state. No such job could recover.

It shows the most that any cheaper way of capturing could save.
"""

import itertools

_REAL_CAPTURES = 32  # those of the first steps


def install():
    from samestep._worker.state.registry import Registry

    native = Registry.capture
    numbers = itertools.count()
    latest = {}

    def capture(self, reads=None, checksums_large=False):
        if next(numbers) < _REAL_CAPTURES:
            latest[checksums_large] = native(self, reads, checksums_large)
        return latest[checksums_large]

    Registry.capture = capture
