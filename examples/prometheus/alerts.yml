# Alerts on the metrics of `pg_outbox serve`. They expect a scrape job called pg_outbox.
groups:
  - name: pg_outbox
    rules:
      - alert: OutboxNotMonitored
        expr: up{job="pg_outbox"} == 0 or pg_outbox_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, or cannot reach its database"

      # By stream and not by state, so that going from one to another does not restart the clock.
      # Streams on a standby are stopped by design.
      - alert: OutboxStreamNotDelivering
        expr: |
          sum without (state) (pg_outbox_stream_state{state=~"starting|retrying|blocked|stopped"}) == 1
          unless on (instance, database) pg_outbox_database_info{standby="true"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Stream {{ $labels.stream }} in {{ $labels.database }} delivers nothing"

      - alert: OutboxStreamLagging
        expr: |
          pg_outbox_stream_lag_seconds > 60
          and ignoring (state) pg_outbox_stream_state{state="streaming"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Stream {{ $labels.stream }} in {{ $labels.database }} is {{ $value | humanizeDuration }} behind"

      # Keep this well below max_slot_wal_keep_size.
      - alert: OutboxSlotKeepsWal
        expr: pg_outbox_stream_retained_wal_bytes > 5 * 2 ^ 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Stream {{ $labels.stream }} in {{ $labels.database }} keeps {{ $value | humanize1024 }}B of WAL"

      - alert: OutboxEventsSkipped
        expr: increase(pg_outbox_stream_skipped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Stream {{ $labels.stream }} in {{ $labels.database }} has dropped bad events"

      # The rest of outbox.diagnose(): long pauses, dead letters, disabled triggers, failing publishers and so on.
      - alert: OutboxError
        expr: |
          pg_outbox_problems{severity="error",
                             problem!~"stream_(stopped|blocked|retrying|failing|lagging)|slot_waiting|unreachable"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.problem }}: {{ $labels.object }}. pg_outbox status shows the fix"

      - alert: OutboxWarning
        expr: pg_outbox_problems{severity="warning"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.problem }}: {{ $labels.object }}. pg_outbox status shows the fix"
