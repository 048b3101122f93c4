# Alerts for scrape jobs with "raincheck" in their name; the chart restricts them to its own release.
# docs/operations.md has the runbook for each.
groups:
  - name: raincheck
    rules:
      - alert: RaincheckDown
        expr: up{job=~".*raincheck.*"} == 0 or absent(up{job=~".*raincheck.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.instance "Raincheck" }} cannot be scraped.'

      - alert: RaincheckNotServing
        expr: raincheck_server_serving{job=~".*raincheck.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} is running but reports that it is not ready.'

      # Refusals are UNAVAILABLE too, and have a separate alert. Any client can cause
      # UNIMPLEMENTED. The empty alternative excludes calls without an error_type.
      - alert: RaincheckFailingCalls
        expr: |
          (
            sum by (namespace, job) (rate(rpc_server_call_duration_seconds_count{job=~".*raincheck.*", error_type!~"|UNIMPLEMENTED"}[5m]))
            - sum by (namespace, job) (rate(raincheck_server_refusals_total{job=~".*raincheck.*", reason!="quota"}[5m]))
          ) / sum by (namespace, job) (rate(rpc_server_call_duration_seconds_count{job=~".*raincheck.*"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.job }} fails {{ $value | humanizePercentage }} of its calls.'

      - alert: RaincheckOverloaded
        expr: |
          sum by (namespace, job) (rate(raincheck_server_refusals_total{job=~".*raincheck.*", reason!~"quota|shutting-down"}[5m]))
          / sum by (namespace, job) (rate(rpc_server_call_duration_seconds_count{job=~".*raincheck.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.job }} refuses {{ $value | humanizePercentage }} of its calls.'

      # Long polls and streams are expected to be slow. Add your own such methods to the pattern.
      - alert: RaincheckSlowCalls
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, rpc_method, le) (
            rate(rpc_server_call_duration_seconds_bucket{job=~".*raincheck.*", rpc_status_code="OK", rpc_method!~".*/(Wait|Export|Watch|ServerReflectionInfo)"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The p99 latency of {{ $labels.rpc_method }} exceeds 1 s.'

      - alert: RaincheckStuckHold
        expr: raincheck_server_hold_oldest_age_seconds{job=~".*raincheck.*"} > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has had a hold open for {{ $value | humanizeDuration }}.'

      - alert: RaincheckSlowCommits
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, instance, le) (
            rate(raincheck_store_commit_sync_duration_seconds_bucket{job=~".*raincheck.*"}[5m])
          )) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The p99 commit latency of {{ $labels.instance }} exceeds 250 ms.'

      - alert: RaincheckNearLimit
        expr: |
          (
            label_replace(raincheck_server_connections{job=~".*raincheck.*"}, "bound", "connections", "", "")
            or label_replace(raincheck_server_calls_in_flight{job=~".*raincheck.*"}, "bound", "in-flight", "", "")
            or label_replace(raincheck_server_calls_long_lived{job=~".*raincheck.*"}, "bound", "long-lived", "", "")
            or label_replace(raincheck_server_buffered_bytes{job=~".*raincheck.*"}, "bound", "buffered-bytes", "", "")
          ) / raincheck_server_limit{job=~".*raincheck.*"} > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} is at {{ $value | humanizePercentage }} of its {{ $labels.bound }} limit.'
