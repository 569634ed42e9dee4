"""State that changes during training although the script has not attached it.

At the end of set-up, `baseline.py` notes all that the script can reach. `changes.py` then carries whatever differs from
that, as part of the rank's small state. A replacement has run the same set-up, so it has the rest already. `audit.py`
names what changes and can't be carried.
"""
