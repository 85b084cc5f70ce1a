# One target is one training job. docs/monitoring.md says what to do about each alert.
# promtool test rules deploy/prometheus/rules_test.yml
groups:
  - name: rankguard
    rules:
      - record: instance:rankguard_goodput:ratio_rate1h
        # A rollback gives up all its steps at once, so more can be lost in an hour than it has.
        expr: clamp_min(1 - rate(rankguard_lost_seconds_total[1h]) / rate(rankguard_training_seconds_total[1h]), 0)

      - alert: RankguardJobGone
        expr: >-
          count without (state) (last_over_time(rankguard_job_state[30m]))
          unless count without (state) (rankguard_job_state)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The job at {{ $labels.instance }} has ended or cannot be reached. `rankguard status` says which.

      - alert: RankguardNoProgress
        expr: changes(rankguard_step[5m]) == 0 and ignoring (state) rankguard_job_state{state="training"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The job at {{ $labels.instance }} has made no step for 10 minutes or more.

      - alert: RankguardNotTraining
        expr: sum without (state) (rankguard_job_state{state!~"training|running|paused"}) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The job at {{ $labels.instance }} has been starting, recovering or ending for 15 minutes.

      - alert: RankguardLongPause
        expr: rankguard_job_state{state="paused"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The job at {{ $labels.instance }} has been paused for an hour.

      - alert: RankguardHostMissing
        expr: rankguard_hosts{role="missing"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The job at {{ $labels.instance }} waits for {{ $value }} host(s), and no spare fits.

      - alert: RankguardFrequentFaults
        expr: sum without (kind) (increase(rankguard_faults_total[1h])) > 5.5
        labels: {severity: warning}
        annotations:
          summary: The job at {{ $labels.instance }} has had more than 5 faults in an hour.

      - alert: RankguardBadHost
        # A host's series begins with its first fault, which increase() cannot see.
        expr: >-
          rankguard_host_faults_total >= 3
          unless rankguard_host_faults_total == rankguard_host_faults_total offset 1h
        labels: {severity: warning}
        annotations:
          summary: Host {{ $labels.host }} has caused {{ $value }} faults in the job at {{ $labels.instance }}.

      - alert: RankguardStepsLost
        expr: increase(rankguard_lost_steps_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: The job at {{ $labels.instance }} has gone back to saved state, and does steps again.

      - alert: RankguardLowGoodput
        expr: >-
          instance:rankguard_goodput:ratio_rate1h < 0.9
          and ignoring (state) max_over_time(rankguard_job_state{state="paused"}[1h]) == 0
          and rankguard_training_seconds_total
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The job at {{ $labels.instance }} has had a goodput of {{ $value | humanizePercentage }} for an hour.

      - alert: RankguardSlowSteps
        expr: >-
          rate(rankguard_step_duration_seconds_sum[10m]) / rate(rankguard_step_duration_seconds_count[10m]) > 1.3
          * rate(rankguard_step_duration_seconds_sum[3h]) / rate(rankguard_step_duration_seconds_count[3h])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Steps of the job at {{ $labels.instance }} take over 1.3 times their mean of the last 3 hours.

      - alert: RankguardStraggler
        expr: rankguard_straggler_slowdown_ratio > 1.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} on {{ $labels.host }} holds up the job at {{ $labels.instance }}.

      - alert: RankguardCheckpointFailing
        expr: rankguard_checkpoint_failing == 1
        labels: {severity: critical}
        annotations:
          summary: The last checkpoint of the job at {{ $labels.instance }} was not saved.

      - alert: RankguardCheckpointOld
        expr: (time() - rankguard_checkpoint_timestamp_seconds or rankguard_training_seconds_total) > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: The job at {{ $labels.instance }} has saved no checkpoint for over 2 hours.

      - alert: RankguardControllerRestarting
        expr: increase(rankguard_controller_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: The controller of the job at {{ $labels.instance }} keeps being replaced.
