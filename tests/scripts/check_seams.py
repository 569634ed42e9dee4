"""Checks an integration's seams against the release of its framework that is installed, which must be a tested one."""

import sys
from importlib import import_module
from importlib.metadata import version

from samestep._integrations.seams import Seams

listed = [value for value in vars(import_module(sys.argv[1])).values() if isinstance(value, Seams)]
assert listed
for seams in listed:
    assert version(seams.package).partition("+")[0] in seams.tested, f"{seams.package} {version(seams.package)}"
    changes = seams.find_changes()
    assert not changes, changes
