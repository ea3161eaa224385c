groups:
  - name: dts-stream
    rules:
      # Is it keeping up?
      - alert: DtsDown
        # By heartbeat, not by `up`: a Pushgateway stays up after the last worker dies.
        expr: |
          max by (group) (max_over_time(dts_heartbeat_timestamp_seconds[1d])) < time() - 120
          or absent_over_time(dts_heartbeat_timestamp_seconds[1d])
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No worker is reporting.
          action: Check that the job runs and that Prometheus reaches it. Unread input waits in Kafka.

      - alert: DtsStalled
        # A stuck reader reports no lag, so DtsFallingBehind would not see it.
        expr: |
          dts_heartbeat_timestamp_seconds - dts_poll_timestamp_seconds > 120
          and dts_poll_timestamp_seconds > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A worker is alive, but has stopped reading.
          action: Check that Kafka takes the output, then read the log of the worker or the runner.

      - alert: DtsInputLost
        # A worker may find the loss as it starts, before its first scrape.
        expr: |
          increase(dts_lost_messages_total[1h]) > 0
          or (dts_lost_messages_total > 0 unless dts_lost_messages_total offset 1h)
        labels: {severity: critical}
        annotations:
          summary: Kafka deleted input before it was read.
          action: Raise the input topic's retention or add workers, and send those readings again.

      - alert: DtsFallingBehind
        expr: |
          sum by (group) (dts_lag_messages) > 300 * sum by (group) (rate(dts_messages_total[5m]))
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Over five minutes of input is unread.
          action: Unless a backlog is shrinking, add workers and partitions before retention drops it.

      - alert: DtsSlowWindows
        expr: |
          histogram_quantile(0.99,
            sum by (group, le) (rate(dts_window_latency_seconds_bucket[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The slowest windows take over five seconds to go out.
          action: See "Time by stage". Add workers or a GPU for model, and check Kafka for publish.

      - alert: DtsNoInput
        expr: sum by (group) (rate(dts_messages_total[1h])) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No message has been read for an hour.
          action: Check the producers, and the name of the input topic.

      # How much is estimated?
      - alert: DtsModelFailing
        expr: sum by (group) (rate(dts_values_total{flag="fallback"}[10m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Gaps are being filled with straight lines.
          action: Read the reason in the worker's log or on the window, and check the device's memory.

      - alert: DtsMostlyUnmeasured
        expr: |
          sum by (group) (rate(dts_values_total{flag!="measured"}[1h]))
            > 0.5 * sum by (group) (rate(dts_values_total[1h]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Under half of the output is measured.
          action: Check that sensors still report at the model's step, and under its channel names.

      - alert: DtsSeriesSilent
        expr: sum by (group) (dts_series{state="silent"}) > 0.2 * sum by (group) (dts_series)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the series are silent.
          action: Check their gateway or network. Their values turn to missing after max_gap steps.

      - alert: DtsDeadLetters
        expr: |
          sum by (group, reason) (rate(dts_dead_letters_total[15m]))
            > on (group) group_left 0.01 * sum by (group) (rate(dts_messages_total[15m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of messages are refused for one reason.
          action: Read the dead-letter topic, mend the producer or the config, and send them again.

      # Can I trust it?
      - alert: DtsWorseThanLinear
        expr: |
          sum by (group, kind, channel) (increase(dts_audit_error_total{method="model"}[6h]))
            > 1.05 * sum by (group, kind, channel) (increase(dts_audit_error_total{method="linear"}[6h]))
          and sum by (group, kind, channel) (increase(dts_audit_values_total[6h])) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A straight line fills this channel better than the model.
          action: Find the kind with dts-stream fleet. Train on recent history, and give or pin that model.

      - alert: DtsIntervalsTooNarrow
        expr: |
          sum by (group, kind, channel) (increase(dts_audit_covered_total[6h]))
            < 0.8 * sum by (group, kind, channel) (increase(dts_audit_values_total[6h]))
          and sum by (group, kind, channel) (increase(dts_audit_values_total[6h])) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: This channel's 90% intervals hold under 80% of the truth.
          action: Do not rely on lo and hi until you have retrained on recent history.

      - alert: DtsModelRefused
        expr: sum by (group) (increase(dts_model_swaps_total{result="refused"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A new version of a model was refused, and the old one goes on.
          action: Read the cause in the worker's log. A restart would fail on that folder.

      - alert: DtsMixedModels
        expr: count by (group, kind) (count by (group, kind, model) (dts_model_info)) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Workers of one group run different models for one kind of device.
          action: Give every worker the same folder, or check that each can read the model topic.
