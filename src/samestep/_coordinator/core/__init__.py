"""The coordinator's decisions. No I/O, clock, randomness or logging: a message and the time go in, effects come out.

`coordinator` is the entry point. The state is in `members`, `membership`, `job`, `recovery`, `incidents`, `moves` and
`checkpoints`, and each object there changes only its own fields. The other modules hold one kind of decision each.
A decision names its cause with a value from `causes`, and `wording` turns that into text.
"""
