# Series have one sample a minute. Each case has a time at which its alert is quiet, and one at which it fires.
rule_files:
  - rules.yml

tests:
  - name: a job is missed for a while, but not when its controller restarts
    interval: 1m
    input_series:
      - {series: 'rankguard_job_state{instance="a", state="training"}', values: 1x10 stale}
      - {series: 'rankguard_job_state{instance="b", state="training"}', values: 1x18 stale 1x60}
    alert_rule_test:
      - {alertname: RankguardJobGone, eval_time: 15m}
      - {alertname: RankguardJobGone, eval_time: 45m}
      - alertname: RankguardJobGone
        eval_time: 19m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The job at a has ended or cannot be reached. `rankguard status` says which."}

  - name: a job stands still, and a paused one may
    interval: 1m
    input_series:
      - {series: 'rankguard_step{instance="a"}', values: 0+10x10 100x30}
      - {series: 'rankguard_job_state{instance="a", state="training"}', values: 1x41}
      - {series: 'rankguard_step{instance="b"}', values: 7x41}
      - {series: 'rankguard_job_state{instance="b", state="training"}', values: 0x41}
    alert_rule_test:
      - {alertname: RankguardNoProgress, eval_time: 20m}
      - alertname: RankguardNoProgress
        eval_time: 26m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: The job at a has made no step for 10 minutes or more.}

  - name: time in several states adds up
    interval: 1m
    input_series:
      - {series: 'rankguard_job_state{instance="a", state="training"}', values: 1x4 0x30}
      - {series: 'rankguard_job_state{instance="a", state="recovering"}', values: 0x4 1x9 0x20}
      - {series: 'rankguard_job_state{instance="a", state="waiting_for_host"}', values: 0x14 1x20}
    alert_rule_test:
      - {alertname: RankguardNotTraining, eval_time: 19m}
      - alertname: RankguardNotTraining
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "The job at a has been starting, recovering or ending for 15 minutes."}

  - name: a pause is forgotten
    interval: 1m
    input_series:
      - {series: 'rankguard_job_state{instance="a", state="paused"}', values: 1x70}
    alert_rule_test:
      - {alertname: RankguardLongPause, eval_time: 59m}
      - alertname: RankguardLongPause
        eval_time: 61m
        exp_alerts:
          - exp_labels: {instance: a, state: paused, severity: warning}
            exp_annotations: {summary: The job at a has been paused for an hour.}

  - name: no spare takes over
    interval: 1m
    input_series:
      - {series: 'rankguard_hosts{instance="a", role="missing"}', values: 0 1 0 2x5}
    alert_rule_test:
      - {alertname: RankguardHostMissing, eval_time: 1m}
      - {alertname: RankguardHostMissing, eval_time: 3m}
      - alertname: RankguardHostMissing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, role: missing, severity: critical}
            exp_annotations: {summary: "The job at a waits for 2 host(s), and no spare fits."}

  - name: faults of all kinds count together
    interval: 1m
    input_series:
      - {series: 'rankguard_faults_total{instance="a", kind="exit"}', values: 0x9 3x100}
      - {series: 'rankguard_faults_total{instance="a", kind="hang"}', values: 0x19 2x9 3x80}
    alert_rule_test:
      - {alertname: RankguardFrequentFaults, eval_time: 25m}
      - {alertname: RankguardFrequentFaults, eval_time: 75m}
      - alertname: RankguardFrequentFaults
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: The job at a has had more than 5 faults in an hour.}

  - name: a host is named for an hour after its third fault, even if all three came at once
    interval: 1m
    input_series:
      - {series: 'rankguard_host_faults_total{instance="a", host="bad"}', values: _x10 3x100}
      - {series: 'rankguard_host_faults_total{instance="a", host="fair"}', values: 1x9 2x100}
    alert_rule_test:
      - {alertname: RankguardBadHost, eval_time: 5m}
      - {alertname: RankguardBadHost, eval_time: 75m}
      - alertname: RankguardBadHost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, host: bad, severity: warning}
            exp_annotations: {summary: Host bad has caused 3 faults in the job at a.}

  - name: a rollback
    interval: 1m
    input_series:
      - {series: 'rankguard_lost_steps_total{instance="a"}', values: 0x9 40x30}
    alert_rule_test:
      - {alertname: RankguardStepsLost, eval_time: 9m}
      - {alertname: RankguardStepsLost, eval_time: 30m}
      - alertname: RankguardStepsLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: info}
            exp_annotations: {summary: "The job at a has gone back to saved state, and does steps again."}

  - name: a quarter of the time is lost, in one job to faults and in the other to a pause
    interval: 1m
    input_series:
      - {series: 'rankguard_training_seconds_total{instance="a"}', values: 0+60x60}
      - {series: 'rankguard_lost_seconds_total{instance="a"}', values: 0+15x60}
      - {series: 'rankguard_job_state{instance="a", state="paused"}', values: 0x60}
      - {series: 'rankguard_training_seconds_total{instance="b"}', values: 0+60x60}
      - {series: 'rankguard_lost_seconds_total{instance="b"}', values: 0+60x15 900x44}
      - {series: 'rankguard_job_state{instance="b", state="paused"}', values: 1x15 0x44}
    alert_rule_test:
      - {alertname: RankguardLowGoodput, eval_time: 10m}
      - alertname: RankguardLowGoodput
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: The job at a has had a goodput of 75% for an hour.}

  - name: steps take twice as long after three hours
    interval: 1m
    input_series:
      - {series: 'rankguard_step_duration_seconds_sum{instance="a"}', values: 0+60x240}
      - {series: 'rankguard_step_duration_seconds_count{instance="a"}', values: 0+60x180 10830+30x59}
    alert_rule_test:
      - {alertname: RankguardSlowSteps, eval_time: 185m}
      - alertname: RankguardSlowSteps
        eval_time: 210m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: Steps of the job at a take over 1.3 times their mean of the last 3 hours.}

  - name: only a marked straggler is named
    interval: 1m
    input_series:
      - {series: 'rankguard_straggler_slowdown_ratio{instance="a", rank="3", host="n1"}', values: 2x15}
      - {series: 'rankguard_straggler_slowdown_ratio{instance="a", rank="4", host="n1"}', values: 1.3x15}
    alert_rule_test:
      - {alertname: RankguardStraggler, eval_time: 9m}
      - alertname: RankguardStraggler
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, rank: "3", host: n1, severity: warning}
            exp_annotations: {summary: Rank 3 on n1 holds up the job at a.}

  - name: a failed checkpoint, until one succeeds
    interval: 1m
    input_series:
      - {series: 'rankguard_checkpoint_failing{instance="a"}', values: 0 1x3 0x3}
    alert_rule_test:
      - {alertname: RankguardCheckpointFailing, eval_time: 0m}
      - {alertname: RankguardCheckpointFailing, eval_time: 6m}
      - alertname: RankguardCheckpointFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: The last checkpoint of the job at a was not saved.}

  - name: a checkpoint grows old
    interval: 1m
    input_series:
      - {series: 'rankguard_training_seconds_total{instance="a"}', values: 0+60x200}
      - {series: 'rankguard_checkpoint_timestamp_seconds{instance="a"}', values: _x30 1800x170}
    alert_rule_test:
      - {alertname: RankguardCheckpointOld, eval_time: 140m}
      - alertname: RankguardCheckpointOld
        eval_time: 160m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: The job at a has saved no checkpoint for over 2 hours.}

  - name: there has never been a checkpoint
    interval: 1m
    input_series:
      - {series: 'rankguard_training_seconds_total{instance="a"}', values: 0+60x200}
    alert_rule_test:
      - {alertname: RankguardCheckpointOld, eval_time: 110m}
      - alertname: RankguardCheckpointOld
        eval_time: 130m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: The job at a has saved no checkpoint for over 2 hours.}

  - name: a third controller is lost
    interval: 1m
    input_series:
      - {series: 'rankguard_controller_restarts_total{instance="a"}', values: 0x20 1 2x3 3x30}
    alert_rule_test:
      - {alertname: RankguardControllerRestarting, eval_time: 24m}
      - {alertname: RankguardControllerRestarting, eval_time: 45m}
      - alertname: RankguardControllerRestarting
        eval_time: 26m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: The controller of the job at a keeps being replaced.}
