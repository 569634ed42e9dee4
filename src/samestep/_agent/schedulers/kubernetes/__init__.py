"""Kubernetes, through its API. All but `borrowing` need the `kubernetes` extra."""
