"""What a job asks of Kubernetes and Slurm, and hears from them. Training never waits for either."""
