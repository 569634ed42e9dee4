"""The half of `--transparent` that runs inside the training process."""
