"""One `samestep run` among the job's others: it finds the coordinator, or is it."""
