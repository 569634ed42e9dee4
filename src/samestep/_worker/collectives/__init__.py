"""Process groups whose native backends can be aborted and rebuilt while the script keeps its references.

A collective goes `group.py` (the object that the script holds) -> `dispatcher.py` (what a failure does to it) ->
`ops.py` (its tensors) -> the native backend, which `pool.py` rebuilds for each generation.

`identities.py` matches groups that are made in mid-run. `threads.py` takes the collectives of other threads, and
`saves.py` those of `async_save`. `job_store.py` serves the script's own use of the store.
"""
