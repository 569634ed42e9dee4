"""Memory that the agent owns and a worker fills, so that a rank's state outlives its worker."""
