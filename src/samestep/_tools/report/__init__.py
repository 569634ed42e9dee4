"""Reports of a run: for the terminal, as JSON, as a page, as metrics and as a trace.

`history` holds all that is known of a run: its event log, and its coordinator's latest answer. From that alone, `state`
says how the job is doing, `failures` what ended it, and `time_breakdown` where its time went. `summary` turns these
into the JSON of `samestep report`, which `views` and `page` show, and `metrics` has the same figures.
"""
