# For `promtool test rules`. In the job "ill" all goes wrong, and its coordinator moves from a to b in minute 10.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="samestep-gone", instance="a"}', values: 0x40}
      - {series: 'samestep_state{job="paused", state="waiting"}', values: 1x40}
      - {series: 'samestep_state{job="ill", state="running"}', values: 1x40}
      - {series: 'samestep_condition{job="ill", condition="stalled"}', values: 1x40}
      - {series: 'samestep_last_progress_timestamp_seconds{job="ill"}', values: 0x40}
      - {series: 'samestep_steps_lost_total{job="ill", instance="a"}', values: 0x9}
      - {series: 'samestep_steps_lost_total{job="ill", instance="b"}', values: _x10 70x30}
      - {series: 'samestep_inexact_total{job="ill"}', values: 0x9 1x30}
      - {series: 'samestep_incidents_total{job="ill", kind="unplanned", recovery="live"}', values: 0+1x40}
      - {series: 'samestep_spares{job="ill", ready="true"}', values: 0x40}
      - {series: 'samestep_unprotected_ranks{job="ill"}', values: 2x40}
      - {series: 'samestep_goodput_ratio{job="ill"}', values: 0.5x40}
      - {series: 'samestep_checkpoint_age_seconds{job="ill"}', values: 0+60x40}
      - {series: 'samestep_checkpoint_interval_seconds{job="ill"}', values: 300x40}
      - {series: 'samestep_spares{job="frugal", ready="true"}', values: 0x40}
      - {series: 'samestep_spares_wanted{job="frugal"}', values: 0x40}
      - {series: 'samestep_checkpoint_age_seconds{job="frugal"}', values: 0+60x40}
      - {series: 'samestep_checkpoint_interval_seconds{job="frugal"}', values: 0x40}
      - {series: 'samestep_checkpoint_age_seconds{job="samestep-well"}', values: 400x40}
      - {series: 'samestep_checkpoint_interval_seconds{job="samestep-well"}', values: 300x40}
      - {series: 'up{job="samestep-well", instance="a"}', values: 0x40}
      - {series: 'up{job="samestep-well", instance="b"}', values: 1x40}
      - {series: 'samestep_coordinator_up{job="samestep-well"}', values: 1x40}
      - {series: 'samestep_state{job="samestep-well", state="running"}', values: 1x40}
      - {series: 'samestep_state{job="samestep-well", state="recovering"}', values: 0x34 1 0x5}
      - {series: 'samestep_last_progress_timestamp_seconds{job="samestep-well"}', values: 0+60x40}
      - {series: 'samestep_steps_lost_total{job="samestep-well"}', values: 70x40}
      - {series: 'samestep_incidents_total{job="samestep-well", kind="unplanned", recovery="live"}', values: 9x40}
      - {series: 'samestep_spares{job="samestep-well", ready="true"}', values: 1x40}
      - {series: 'samestep_goodput_ratio{job="samestep-well"}', values: 0.99x40}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="SamestepCoordinatorUnreachable", job="samestep-gone"}', value: 1}
          - {labels: '{alertname="SamestepPaused", job="paused"}', value: 1}
          - {labels: '{alertname="SamestepStalled", job="ill"}', value: 1}
          - {labels: '{alertname="SamestepNoProgress", job="ill"}', value: 1}
          - {labels: '{alertname="SamestepStepsLost", job="ill"}', value: 1}
          - {labels: '{alertname="SamestepInexact", job="ill"}', value: 1}
          - {labels: '{alertname="SamestepFailingOften", job="ill"}', value: 1}
          - {labels: '{alertname="SamestepNoSpare", job="ill"}', value: 1}
          - {labels: '{alertname="SamestepUnprotected", job="ill"}', value: 1}
          - {labels: '{alertname="SamestepLowGoodput", job="ill"}', value: 1}
          - {labels: '{alertname="SamestepCheckpointOld", job="ill"}', value: 1}
