"""Large tensors between two workers, through the job's own backend: backups, and the copies of a recovery."""
