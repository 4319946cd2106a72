# For `promtool test rules`.
rule_files: [../../examples/prometheus/alerts.yml]
tests:
  - name: a stream that alternates between failures alerts, but not on a standby
    interval: 1m
    input_series:
      - {series: 'pg_outbox_stream_state{instance="a", database="d", stream="s", state="retrying"}', values: 1 0 1 0 1 0 1}
      - {series: 'pg_outbox_stream_state{instance="a", database="d", stream="s", state="starting"}', values: 0 1 0 1 0 1 0}
      - {series: 'pg_outbox_stream_state{instance="b", database="d", stream="s", state="stopped"}', values: 1x6}
      - {series: 'pg_outbox_database_info{instance="b", database="d", standby="true"}', values: 1x6}
    alert_rule_test:
      - {eval_time: 4m, alertname: OutboxStreamNotDelivering}
      - eval_time: 6m
        alertname: OutboxStreamNotDelivering
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, database: d, stream: s}
            exp_annotations: {summary: Stream s in d delivers nothing}

  - name: only a stream that is streaming lags
    interval: 1m
    input_series:
      - {series: 'pg_outbox_stream_lag_seconds{database="d", stream="slow"}', values: 90x6}
      - {series: 'pg_outbox_stream_state{database="d", stream="slow", state="streaming"}', values: 1x6}
      - {series: 'pg_outbox_stream_lag_seconds{database="d", stream="paused"}', values: 90x6}
      - {series: 'pg_outbox_stream_state{database="d", stream="paused", state="streaming"}', values: 0x6}
    alert_rule_test:
      - eval_time: 6m
        alertname: OutboxStreamLagging
        exp_alerts:
          - exp_labels: {severity: warning, database: d, stream: slow}
            exp_annotations: {summary: Stream slow in d is 1m 30s behind}

  - name: a pause that keeps events waiting is an error
    interval: 1m
    input_series:
      - {series: 'pg_outbox_problems{severity="error", problem="stream_paused", object="s"}', values: 1x6}
      - {series: 'pg_outbox_problems{severity="error", problem="stream_blocked", object="t"}', values: 1x6}
    alert_rule_test:
      - eval_time: 6m
        alertname: OutboxError
        exp_alerts:
          - exp_labels: {severity: critical, problem: stream_paused, object: s}
            exp_annotations: {summary: "stream_paused: s. pg_outbox status shows the fix"}

  - name: a server that does not answer alerts once
    interval: 1m
    input_series:
      - {series: 'pg_outbox_up{instance="a"}', values: 0x6}
      - {series: 'pg_outbox_problems{instance="a", severity="error", problem="unreachable"}', values: 1x6}
    alert_rule_test:
      - {eval_time: 6m, alertname: OutboxError}
      - eval_time: 6m
        alertname: OutboxNotMonitored
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a is down, or cannot reach its database"}
