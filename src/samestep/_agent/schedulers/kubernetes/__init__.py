"""Kubernetes, through its API. All but `lending` need the `kubernetes` extra."""
