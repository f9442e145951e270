# Prometheus rules, for daemons that are scraped as job="kvxferd". docs/runbook.md has an entry for
# each alert, and tests/deploy/alert_cases.yaml their tests.
groups:
  - name: kvxferd
    rules:
      - alert: KvxferdDown
        expr: up{job="kvxferd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot reach the daemon.
      - alert: KvxferdRestarting
        expr: changes(kvxferd_process_start_time_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The daemon has restarted three times or more in 30 minutes.
      - alert: KvxferdWedged
        expr: kvxferd_wedged_threads > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A thread that moves KV has stopped.
      - alert: KvxferdReloadFailed
        expr: kvxferd_reload_failed > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The config was not reloaded, so the daemon runs with an earlier one.
      - alert: KvxferdLogsDropped
        expr: increase(kvxferd_log_dropped_lines_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Log lines are lost, because nothing reads the daemon's stderr or its disk is full.
      - alert: KvxferdDescriptorsLow
        expr: kvxferd_process_open_fds / kvxferd_process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon is near its limit on open files. Raise LimitNOFILE.
      - alert: KvxferdNoRanks
        expr: kvxferd_ranks == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No engine is attached.
      - alert: KvxferdTransfersFailing
        expr: >-
          sum without (outcome, reason) (rate(kvxferd_transfers_total{direction=~"send|receive", outcome="failure", reason!="cancelled"}[5m]))
          / sum without (outcome, reason) (rate(kvxferd_transfers_total{direction=~"send|receive"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of transfers fail, not counting cancelled ones. `kvxferd status` says why.
      - alert: KvxferdPeersDisagree
        expr: >-
          sum without (direction, outcome) (increase(kvxferd_transfers_total{reason=~"mismatch|protocol"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Transfers fail because the two sides are set up differently. `kvxferd status` says how.
      - alert: KvxferdDeviceFault
        expr: >-
          sum without (direction, outcome, reason) (increase(kvxferd_transfers_total{reason="device"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A device has failed, or has stopped copying.
      - alert: KvxferdLinksBreaking
        expr: increase(kvxferd_link_resumptions_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Connections to sources keep breaking, or bytes arrive damaged.
      - alert: KvxferdBlocksHeld
        expr: kvxferd_held_blocks_age_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The oldest open transfer has held its blocks for over two minutes. `kvxferd cancel` ends it.
      - alert: KvxferdSlowTransfers
        expr: histogram_quantile(0.9, rate(kvxferd_exposed_seconds_bucket[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of sends end over a second after their prefill.
      - alert: KvxferdSignalsLost
        expr: >-
          sum without (outcome) (rate(kvxferd_signals_total{outcome!="accepted"}[5m]))
          / sum without (outcome) (rate(kvxferd_signals_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of layer signals are not used, so KV leaves only after each step.
      - alert: KvxferdGateLate
        expr: >-
          rate(kvxferd_gate_deadlines_total[5m])
          / rate(kvxferd_gate_wait_seconds_count[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of gated layers miss every window, and may slow collectives.
      - alert: KvxferdHelperDown
        expr: kvxferd_helper_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Mooncake, the disk tier or the cluster store cannot be used.
      - alert: KvxferdDiskErrors
        expr: rate(kvxferd_disk_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The prefix pool's disk keeps failing, so it gives misses.
