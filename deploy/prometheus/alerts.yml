# Example rules for samestep's /metrics; see docs/report.md. Tune the thresholds to your step time and cluster.
# They expect one scrape job for each training job, which lists all of its nodes: only the coordinator's answers.
groups:
  - name: samestep
    rules:
      - alert: SamestepCoordinatorUnreachable
        # A job that has ended looks the same. Take its targets out when it does.
        expr: >-
          (max by (job) (up{job=~"samestep.*"}) == 0) or (max by (job) (samestep_coordinator_up) == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator of {{ $labels.job }} answers"
      - alert: SamestepPaused
        expr: max by (job) (samestep_state{state=~"recovering|waiting"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} is recovering, or waits for a spare"
      - alert: SamestepStalled
        expr: max by (job) (samestep_condition{condition="stalled"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No rank of {{ $labels.job }} makes progress"
      - alert: SamestepNoProgress
        expr: >-
          time() - max by (job) (samestep_last_progress_timestamp_seconds) > 900
          and on (job) samestep_state{state="running"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has made no step for 15 minutes"
      - alert: SamestepStepsLost
        # Not increase(), which would miss a loss that also changed the coordinator, and with it the series.
        expr: max by (job) (samestep_steps_lost_total) > min by (job) (min_over_time(samestep_steps_lost_total[30m]))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} went back to a checkpoint"
      - alert: SamestepInexact
        expr: max by (job) (samestep_inexact_total) > min by (job) (min_over_time(samestep_inexact_total[30m]))
        labels: {severity: warning}
        annotations:
          summary: "A recovery of {{ $labels.job }} may have changed a value"
      - alert: SamestepFailingOften
        expr: >-
          sum by (job) (
            max by (job, recovery) (samestep_incidents_total{kind="unplanned"})
            - min by (job, recovery) (min_over_time(samestep_incidents_total{kind="unplanned"}[1h]))
          ) >= 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} had five or more failures in an hour"
      - alert: SamestepNoSpare
        expr: >-
          max by (job) (samestep_spares{ready="true"}) == 0
          unless on (job) samestep_spares_wanted == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has no spare that is ready"
      - alert: SamestepUnprotected
        expr: max by (job) (samestep_unprotected_ranks) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Some state of {{ $labels.job }} has no copy"
      - alert: SamestepCheckpointOld
        # The interval is 0 for a job without --checkpoint-every. The ten minutes are for the writing.
        expr: >-
          max by (job) (samestep_checkpoint_age_seconds) > 2 * max by (job) (samestep_checkpoint_interval_seconds > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has written no checkpoint for {{ $value | humanizeDuration }}"
      - alert: SamestepLowGoodput
        expr: max by (job) (samestep_goodput_ratio) < 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The goodput of {{ $labels.job }} is under 90%"
