"""Process groups whose native backends can be aborted and rebuilt while the script keeps its references.

A collective goes `group.py` (the object that the script holds) -> `dispatcher.py` (what a failure does to it) ->
`ops.py` (its tensors) -> the native backend, which `pool.py` rebuilds for each generation.
"""
