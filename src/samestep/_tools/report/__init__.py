"""Reports of a run: for the terminal, as JSON, as a page, as metrics and as a trace.

`history` folds the event log, `summary` turns that into the JSON of `samestep report`, and `views` and `page` show it.
"""
