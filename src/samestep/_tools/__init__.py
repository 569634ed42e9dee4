"""What people run beside a job: the report, the status page, the cost calculator and the drill."""
