"""One time base for many nodes, from probes between them. No system clock is ever set.

Each node sends pairs of UDP probes to a few peers (`prober`), and fits a line to each peer's offset (`estimator`,
`fit`). One node combines all the lines against a reference clock (`survey`, `tree`, `mesh`). Every offset comes with a
bound on its error.

An *era* is a random number that names the time between two steps of a node's clock. Timestamps of different eras are
never compared.
"""
