"""Runs a trainer's script for a drill's plain run. It only attaches the result, so that it is compared."""

import os
import runpy
import sys

from samestep._integrations import registry

if __name__ == "__main__":
    registry.install_in_plain_run()
    sys.argv = sys.argv[1:]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        host = sys.modules.get("samestep._integrations.host")  # imported only if a trainer was
        if host:
            host.attach_result()
