"""A worker's decisions, with no I/O, clock or torch. `states.py` has the diagram, and `../driver.py` does the I/O."""
