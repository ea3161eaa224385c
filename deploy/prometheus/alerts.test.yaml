# promtool test rules deploy/prometheus/alerts.test.yaml
# Each alert fires for the group "bad", and for no other.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a worker died, though a Pushgateway may still show its last numbers
    interval: 1m
    input_series:
      - {series: 'dts_heartbeat_timestamp_seconds{group="bad"}', values: 0+0x10}
      - {series: 'dts_heartbeat_timestamp_seconds{group="scaled-in",worker="0"}', values: 0+60x10}
      - {series: 'dts_heartbeat_timestamp_seconds{group="scaled-in",worker="1"}', values: 0 stale}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsDown",alertstate="firing"})
        eval_time: 10m
        exp_samples: &bad [{labels: '{group="bad"}', value: 1}]

  - name: no worker was ever seen
    interval: 1m
    promql_expr_test:
      - expr: count(ALERTS{alertname="DtsDown",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: "{}", value: 1}]

  - name: input is lost, while running or at the start
    interval: 1m
    input_series:
      - {series: 'dts_lost_messages_total{group="bad",worker="0"}', values: 0+0x80 5+0x20}
      - {series: 'dts_lost_messages_total{group="bad",worker="1"}', values: _x90 5+0x10}
      - {series: 'dts_lost_messages_total{group="good"}', values: 0+0x100}
      - {series: 'dts_lost_messages_total{group="long-ago"}', values: 0 5+0x100}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsInputLost",alertstate="firing"})
        eval_time: 100m
        exp_samples: [{labels: '{group="bad"}', value: 2}]

  - name: one reader of two blocks
    interval: 1m
    input_series:
      - {series: 'dts_heartbeat_timestamp_seconds{group="bad",worker="0"}', values: 0+60x10}
      - {series: 'dts_poll_timestamp_seconds{group="bad",worker="0"}', values: 60+0x10}
      - {series: 'dts_heartbeat_timestamp_seconds{group="bad",worker="1"}', values: 0+60x10}
      - {series: 'dts_poll_timestamp_seconds{group="bad",worker="1"}', values: 0+60x10}
      - {series: 'dts_heartbeat_timestamp_seconds{group="good"}', values: 0+60x10}
      - {series: 'dts_poll_timestamp_seconds{group="good"}', values: 0+60x10}
      - {series: 'dts_heartbeat_timestamp_seconds{group="other-source"}', values: 0+60x10}
      - {series: 'dts_poll_timestamp_seconds{group="other-source"}', values: 0+0x10}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsStalled",alertstate="firing"})
        eval_time: 10m
        exp_samples: *bad

  - name: the same lag is hours of a slow stream, and seconds of a fast one
    interval: 1m
    input_series:
      - {series: 'dts_lag_messages{group="bad"}', values: 50000+0x30}
      - {series: 'dts_messages_total{group="bad"}', values: 0+60x30}
      - {series: 'dts_lag_messages{group="fast"}', values: 50000+0x30}
      - {series: 'dts_messages_total{group="fast"}', values: 0+600000x30}
      - {series: 'dts_lag_messages{group="idle"}', values: 0+0x30}
      - {series: 'dts_messages_total{group="idle"}', values: 9+0x30}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsFallingBehind",alertstate="firing"})
        eval_time: 30m
        exp_samples: *bad

  - name: a tenth of the windows are slow
    interval: 1m
    input_series:
      - {series: 'dts_window_latency_seconds_bucket{group="bad",le="5"}', values: 0+90x30}
      - {series: 'dts_window_latency_seconds_bucket{group="bad",le="10"}', values: 0+100x30}
      - {series: 'dts_window_latency_seconds_bucket{group="bad",le="+Inf"}', values: 0+100x30}
      - {series: 'dts_window_latency_seconds_bucket{group="good",le="5"}', values: 0+100x30}
      - {series: 'dts_window_latency_seconds_bucket{group="good",le="+Inf"}', values: 0+100x30}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsSlowWindows",alertstate="firing"})
        eval_time: 30m
        exp_samples: *bad

  - name: the input stops
    interval: 1m
    input_series:
      - {series: 'dts_messages_total{group="bad"}', values: 0+60x10 600+0x110}
      - {series: 'dts_messages_total{group="good",worker="0"}', values: 0+1x120}
      - {series: 'dts_messages_total{group="good",worker="1"}', values: 0+0x120}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsNoInput",alertstate="firing"})
        eval_time: 2h
        exp_samples: *bad

  - name: one batch falls back
    interval: 1m
    input_series:
      - {series: 'dts_values_total{group="bad",flag="fallback"}', values: 0+0x5 40+0x5}
      - {series: 'dts_values_total{group="good",flag="fallback"}', values: 0+0x10}
      - {series: 'dts_values_total{group="good",flag="imputed"}', values: 0+40x10}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsModelFailing",alertstate="firing"})
        eval_time: 10m
        exp_samples: *bad

  - name: imputed and missing values together outnumber the measured
    interval: 1m
    input_series:
      - {series: 'dts_values_total{group="bad",flag="measured"}', values: 0+40x40}
      - {series: 'dts_values_total{group="bad",flag="imputed"}', values: 0+30x40}
      - {series: 'dts_values_total{group="bad",flag="missing"}', values: 0+30x40}
      - {series: 'dts_values_total{group="good",flag="measured"}', values: 0+70x40}
      - {series: 'dts_values_total{group="good",flag="imputed"}', values: 0+30x40}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsMostlyUnmeasured",alertstate="firing"})
        eval_time: 40m
        exp_samples: *bad

  - name: a third of the fleet goes silent
    interval: 1m
    input_series:
      - {series: 'dts_series{group="bad",state="live"}', values: 200+0x20}
      - {series: 'dts_series{group="bad",state="silent"}', values: 100+0x20}
      - {series: 'dts_series{group="good",state="live"}', values: 2000+0x20}
      - {series: 'dts_series{group="good",state="silent"}', values: 100+0x20}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsSeriesSilent",alertstate="firing"})
        eval_time: 20m
        exp_samples: *bad

  - name: a twentieth of the messages are refused
    interval: 1m
    input_series:
      - {series: 'dts_messages_total{group="bad"}', values: 0+100x20}
      - {series: 'dts_dead_letters_total{group="bad",reason="malformed"}', values: 0+5x20}
      - {series: 'dts_messages_total{group="good"}', values: 0+10000x20}
      - {series: 'dts_dead_letters_total{group="good",reason="malformed"}', values: 0+5x20}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsDeadLetters",alertstate="firing"})
        eval_time: 20m
        exp_samples: *bad

  - name: the audit finds fault, on enough values to be sure
    interval: 1m
    input_series:
      - {series: 'dts_audit_values_total{group="bad",channel="flow"}', values: 0+100x60}
      - {series: 'dts_audit_covered_total{group="bad",channel="flow"}', values: 0+60x60}
      - {series: 'dts_audit_error_total{group="bad",channel="flow",method="model"}', values: 0+12x60}
      - {series: 'dts_audit_error_total{group="bad",channel="flow",method="linear"}', values: 0+9x60}
      - {series: 'dts_audit_values_total{group="good",channel="flow"}', values: 0+100x60}
      - {series: 'dts_audit_covered_total{group="good",channel="flow"}', values: 0+90x60}
      - {series: 'dts_audit_error_total{group="good",channel="flow",method="model"}', values: 0+6x60}
      - {series: 'dts_audit_error_total{group="good",channel="flow",method="linear"}', values: 0+9x60}
      - {series: 'dts_audit_values_total{group="few",channel="flow"}', values: 0+2x60}
      - {series: 'dts_audit_covered_total{group="few",channel="flow"}', values: 0+1x60}
      - {series: 'dts_audit_error_total{group="few",channel="flow",method="model"}', values: 0+2x60}
      - {series: 'dts_audit_error_total{group="few",channel="flow",method="linear"}', values: 0+1x60}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsWorseThanLinear",alertstate="firing"})
        eval_time: 1h
        exp_samples: *bad
      - expr: count by (group) (ALERTS{alertname="DtsIntervalsTooNarrow",alertstate="firing"})
        eval_time: 1h
        exp_samples: *bad

  - name: a rollout stops halfway
    interval: 1m
    input_series:
      - {series: 'dts_model_info{group="bad",worker="0",model="old"}', values: 1+0x40}
      - {series: 'dts_model_info{group="bad",worker="1",model="new"}', values: 1+0x40}
      - {series: 'dts_model_info{group="good",worker="0",model="new"}', values: 1+0x40}
      - {series: 'dts_model_info{group="good",worker="1",model="new"}', values: 1+0x40}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsMixedModels",alertstate="firing"})
        eval_time: 40m
        exp_samples: *bad

  - name: a damaged model is offered
    interval: 1m
    input_series:
      - {series: 'dts_model_swaps_total{group="bad",result="refused"}', values: 0+0x5 1+0x5}
      - {series: 'dts_model_swaps_total{group="good",result="served"}', values: 0+0x5 1+0x5}
    promql_expr_test:
      - expr: count by (group) (ALERTS{alertname="DtsModelRefused",alertstate="firing"})
        eval_time: 10m
        exp_samples: *bad
