# promtool test rules deploy/monitoring/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: an outage alerts, and a restart does not
    interval: 1m
    input_series:
      - series: 'up{job="raincheck", instance="a"}'
        values: 1 0x10
      - series: 'up{job="raincheck", instance="b"}'
        values: 1 1 1 1 0 0 1x5
      - series: 'raincheck_server_serving{job="raincheck", instance="a"}'
        values: 1 0x10
      - series: 'raincheck_server_serving{job="raincheck", instance="b"}'
        values: 1 1 1 1 0 0 1x5
    alert_rule_test:
      - eval_time: 5m
        alertname: RaincheckDown
        exp_alerts:
          - exp_labels: {severity: critical, job: raincheck, instance: a}
            exp_annotations: {summary: 'a cannot be scraped.'}
      - eval_time: 5m
        alertname: RaincheckNotServing
        exp_alerts:
          - exp_labels: {severity: critical, job: raincheck, instance: a}
            exp_annotations: {summary: 'a is running but reports that it is not ready.'}

  - name: an absent scrape target alerts
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 5m
        alertname: RaincheckDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 'Raincheck cannot be scraped.'}

  - name: refusals are overload, not failure
    interval: 1m
    input_series:
      - series: 'rpc_server_call_duration_seconds_count{job="raincheck", instance="a", rpc_status_code="OK"}'
        values: 0+750x20
      - series: 'rpc_server_call_duration_seconds_count{job="raincheck", instance="a", rpc_status_code="UNAVAILABLE", error_type="UNAVAILABLE"}'
        values: 0+250x20
      - series: 'raincheck_server_refusals_total{job="raincheck", instance="a", reason="queue-delay"}'
        values: 0+250x20
    alert_rule_test:
      - eval_time: 5m
        alertname: RaincheckOverloaded
      - eval_time: 15m
        alertname: RaincheckOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, job: raincheck}
            exp_annotations: {summary: 'raincheck refuses 25% of its calls.'}
      - eval_time: 15m
        alertname: RaincheckFailingCalls

  - name: a storage outage is failure, not overload
    interval: 1m
    input_series:
      - series: 'rpc_server_call_duration_seconds_count{job="raincheck", instance="a", rpc_status_code="OK"}'
        values: 0+750x20
      - series: 'rpc_server_call_duration_seconds_count{job="raincheck", instance="a", rpc_status_code="UNAVAILABLE", error_type="UNAVAILABLE"}'
        values: 0+250x20
      - series: 'raincheck_server_refusals_total{job="raincheck", instance="a", reason="queue-delay"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 15m
        alertname: RaincheckFailingCalls
        exp_alerts:
          - exp_labels: {severity: critical, job: raincheck}
            exp_annotations: {summary: 'raincheck fails 25% of its calls.'}
      - eval_time: 15m
        alertname: RaincheckOverloaded

  - name: client errors and quota refusals are neither failure nor overload
    interval: 1m
    input_series:
      - series: 'rpc_server_call_duration_seconds_count{job="raincheck", instance="a", rpc_status_code="NOT_FOUND"}'
        values: 0+500x20
      - series: 'rpc_server_call_duration_seconds_count{job="raincheck", instance="a", rpc_status_code="RESOURCE_EXHAUSTED"}'
        values: 0+500x20
      - series: 'rpc_server_call_duration_seconds_count{job="raincheck", instance="a", rpc_status_code="INTERNAL", error_type="INTERNAL"}'
        values: 0+1x20
      - series: 'rpc_server_call_duration_seconds_count{job="raincheck", instance="a", rpc_status_code="UNIMPLEMENTED", error_type="UNIMPLEMENTED"}'
        values: 0+500x20
      - series: 'raincheck_server_refusals_total{job="raincheck", instance="a", reason="quota"}'
        values: 0+500x20
      - series: 'raincheck_server_refusals_total{job="raincheck", instance="a", reason="queue-delay"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 15m
        alertname: RaincheckFailingCalls
      - eval_time: 15m
        alertname: RaincheckOverloaded

  - name: slow calls alert, and long polls do not
    interval: 1m
    input_series:
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Put", rpc_status_code="OK", le="1"}'
        values: 0+90x20
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Put", rpc_status_code="OK", le="5"}'
        values: 0+100x20
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Put", rpc_status_code="OK", le="+Inf"}'
        values: 0+100x20
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Get", rpc_status_code="OK", le="1"}'
        values: 0+100x20
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Get", rpc_status_code="OK", le="5"}'
        values: 0+100x20
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Get", rpc_status_code="OK", le="+Inf"}'
        values: 0+100x20
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Wait", rpc_status_code="OK", le="1"}'
        values: 0+0x20
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Wait", rpc_status_code="OK", le="5"}'
        values: 0+100x20
      - series: 'rpc_server_call_duration_seconds_bucket{job="raincheck", instance="a", rpc_method="s/Wait", rpc_status_code="OK", le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - eval_time: 15m
        alertname: RaincheckSlowCalls
        exp_alerts:
          - exp_labels: {severity: warning, job: raincheck, rpc_method: s/Put}
            exp_annotations: {summary: 'The p99 latency of s/Put exceeds 1 s.'}

  - name: a hold that is never released alerts
    interval: 1m
    input_series:
      - series: 'raincheck_server_hold_oldest_age_seconds{job="raincheck", instance="a"}'
        values: 0+60x10
      - series: 'raincheck_server_hold_oldest_age_seconds{job="raincheck", instance="b"}'
        values: 5x10
    alert_rule_test:
      - eval_time: 1m
        alertname: RaincheckStuckHold
      - eval_time: 5m
        alertname: RaincheckStuckHold
        exp_alerts:
          - exp_labels: {severity: warning, job: raincheck, instance: a}
            exp_annotations: {summary: 'a has had a hold open for 5m 0s.'}

  - name: a slow disk alerts
    interval: 1m
    input_series:
      - series: 'raincheck_store_commit_sync_duration_seconds_bucket{job="raincheck", instance="a", le="0.25"}'
        values: 0+90x20
      - series: 'raincheck_store_commit_sync_duration_seconds_bucket{job="raincheck", instance="a", le="1"}'
        values: 0+100x20
      - series: 'raincheck_store_commit_sync_duration_seconds_bucket{job="raincheck", instance="a", le="+Inf"}'
        values: 0+100x20
      - series: 'raincheck_store_commit_sync_duration_seconds_bucket{job="raincheck", instance="b", le="0.25"}'
        values: 0+100x20
      - series: 'raincheck_store_commit_sync_duration_seconds_bucket{job="raincheck", instance="b", le="1"}'
        values: 0+100x20
      - series: 'raincheck_store_commit_sync_duration_seconds_bucket{job="raincheck", instance="b", le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - eval_time: 15m
        alertname: RaincheckSlowCommits
        exp_alerts:
          - exp_labels: {severity: warning, job: raincheck, instance: a}
            exp_annotations: {summary: 'The p99 commit latency of a exceeds 250 ms.'}

  - name: each gauge is compared with its own limit
    interval: 1m
    input_series:
      - series: 'raincheck_server_connections{job="raincheck", instance="a"}'
        values: 90x20
      - series: 'raincheck_server_calls_in_flight{job="raincheck", instance="a"}'
        values: 500x20
      - series: 'raincheck_server_limit{job="raincheck", instance="a", bound="connections"}'
        values: 100x20
      - series: 'raincheck_server_limit{job="raincheck", instance="a", bound="in-flight"}'
        values: 1000x20
    alert_rule_test:
      - eval_time: 15m
        alertname: RaincheckNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, job: raincheck, instance: a, bound: connections}
            exp_annotations: {summary: 'a is at 90% of its connections limit.'}
