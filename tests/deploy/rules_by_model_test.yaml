# For `promtool test rules`: series with a `model` label. Those without are in rules_test.yaml.
rule_files: [../../deploy/chart/files/rules.yaml]

tests:
  - name: a hot model hides no light one's failures, and a few lookups of no model raise nothing
    interval: 1m
    input_series:
      - {series: 'shardbag_requests_total{job="shardbag", model="hot", outcome="ok"}', values: 0+599280x20}
      - {series: 'shardbag_requests_total{job="shardbag", model="hot", outcome="internal"}', values: 0+0x20}
      - {series: 'shardbag_requests_total{job="shardbag", model="light", outcome="ok"}', values: 0+420x20}
      - {series: 'shardbag_requests_total{job="shardbag", model="light", outcome="unavailable"}', values: 0+60x20}
      - {series: 'shardbag_requests_total{job="shardbag", model="light", outcome="overloaded"}', values: 0+120x20}
      - {series: 'shardbag_requests_total{job="shardbag", model="idle", outcome="internal"}', values: 0+0x20}
      - {series: 'shardbag_requests_total{job="shardbag", outcome="overloaded"}', values: 0+60x20}
      - {series: 'shardbag_requests_total{job="shardbag", outcome="unavailable"}', values: 0+60x20}
    promql_expr_test:
      - expr: round(job_model_outcome:shardbag_requests:rate5m{outcome="ok"})
        eval_time: 10m
        exp_samples:
          - {labels: '{job="shardbag", model="hot", outcome="ok"}', value: 9988}
          - {labels: '{job="shardbag", model="light", outcome="ok"}', value: 7}
      - expr: job_model_outcome:shardbag_requests:ratio_rate5m{outcome="overloaded"} + 0
        eval_time: 10m
        exp_samples:
          - {labels: '{job="shardbag", model="light", outcome="overloaded"}', value: 0.2}
          - {labels: '{job="shardbag", outcome="overloaded"}', value: 0.0001}
      - expr: job_model:shardbag_errors:ratio_rate5m{model!="idle"} + 0
        eval_time: 10m
        exp_samples:
          - {labels: '{job="shardbag", model="hot"}', value: 0}
          - {labels: '{job="shardbag", model="light"}', value: 0.1}
          - {labels: '{job="shardbag"}', value: 0.0001}
      - expr: job:shardbag_errors:ratio_rate5m + 0
        eval_time: 10m
        exp_samples:
          - {labels: '{job="shardbag"}', value: 0.0002}
    alert_rule_test:
      - alertname: ShardbagErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: shardbag, model: light, severity: critical}
            exp_annotations:
              summary: 10% of lookups of model light fail.
              runbook: docs/operations/runbook.md#shardbagerrors
      - alertname: ShardbagOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: shardbag, model: light, severity: critical}
            exp_annotations:
              summary: 20% of lookups of model light are refused for overload.
              runbook: docs/operations/runbook.md#shardbagoverloaded

  - name: many lookups that are refused before their model is known
    interval: 1m
    input_series:
      - {series: 'shardbag_requests_total{job="shardbag", model="hot", outcome="ok"}', values: 0+5400x20}
      - {series: 'shardbag_requests_total{job="shardbag", outcome="overloaded"}', values: 0+600x20}
    alert_rule_test:
      - alertname: ShardbagOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: shardbag, severity: critical}
            exp_annotations:
              summary: 10% of lookups are refused for overload.
              runbook: docs/operations/runbook.md#shardbagoverloaded

  - name: a fast model hides no slow one
    interval: 1m
    input_series:
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", model="hot", le="0.1"}', values: 0+6000000x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", model="hot", le="0.25"}', values: 0+6000000x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", model="hot", le="+Inf"}', values: 0+6000000x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", model="light", le="0.1"}', values: 0+5880x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", model="light", le="0.25"}', values: 0+6000x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", model="light", le="+Inf"}', values: 0+6000x20}
    promql_expr_test:
      - expr: round(1000 * job_model:shardbag_request_seconds:p99_5m)
        eval_time: 10m
        exp_samples:
          - {labels: '{job="shardbag", model="hot"}', value: 99}
          - {labels: '{job="shardbag", model="light"}', value: 175}
    alert_rule_test:
      - alertname: ShardbagSlowLookups
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: shardbag, model: light, severity: warning}
            exp_annotations:
              summary: One lookup in a hundred of model light takes over 175ms.
              runbook: docs/operations/runbook.md#shardbagslowlookups

  - name: models that are damaged or have lost their memory alert by name, and one that is loading does not
    interval: 1m
    input_series:
      - {series: 'shardbag_model_available{job="shardbag", instance="r", model="fine"}', values: 1x40}
      - {series: 'shardbag_replicas{job="shardbag", instance="r", model="fine", shard="0"}', values: 2x40}
      - {series: 'shardbag_shard_wanted_version{job="shardbag", instance="s", model="fine"}', values: 900x40}
      - {series: 'shardbag_shard_load_failed{job="shardbag", instance="s", model="fine"}', values: 0x40}
      - {series: 'shardbag_model_available{job="shardbag", instance="r", model="stale"}', values: 1x40}
      - {series: 'shardbag_replicas{job="shardbag", instance="r", model="stale", shard="0"}', values: 2x40}
      - {series: 'shardbag_shard_wanted_version{job="shardbag", instance="s", model="stale"}', values: 3x40}
      - {series: 'shardbag_shard_load_failed{job="shardbag", instance="s", model="stale"}', values: 1x40}
      - {series: 'shardbag_model_available{job="shardbag", instance="r", model="evicted"}', values: 0x40}
      - {series: 'shardbag_replicas{job="shardbag", instance="r", model="evicted", shard="0"}', values: 0x40}
      - {series: 'shardbag_shard_wanted_version{job="shardbag", instance="s", model="evicted"}', values: 0x40}
      - {series: 'shardbag_shard_load_failed{job="shardbag", instance="s", model="evicted"}', values: 1x40}
      - {series: 'shardbag_model_available{job="shardbag", instance="r", model="damaged"}', values: 0x40}
      - {series: 'shardbag_shard_wanted_version{job="shardbag", instance="s", model="damaged"}', values: 1x40}
      - {series: 'shardbag_shard_load_failed{job="shardbag", instance="s", model="damaged"}', values: 1x40}
      - {series: 'shardbag_model_available{job="shardbag", instance="r", model="loading"}', values: 0x40}
      - {series: 'shardbag_shard_wanted_version{job="shardbag", instance="s", model="loading"}', values: 7x40}
      - {series: 'shardbag_shard_load_failed{job="shardbag", instance="s", model="loading"}', values: 0x40}
    alert_rule_test:
      - {alertname: ShardbagShardDown, eval_time: 35m}
      - {alertname: ShardbagOneReplica, eval_time: 35m}
      - {alertname: ShardbagModelUnavailable, eval_time: 1m}
      - alertname: ShardbagModelUnavailable
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: shardbag, model: damaged, severity: critical}
            exp_annotations:
              summary: Model damaged cannot be served.
              runbook: docs/operations/runbook.md#shardbagmodelunavailable
          - exp_labels: {job: shardbag, model: evicted, severity: critical}
            exp_annotations:
              summary: Model evicted cannot be served.
              runbook: docs/operations/runbook.md#shardbagmodelunavailable
      - alertname: ShardbagVersionNotLoaded
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: shardbag, instance: s, model: damaged, severity: warning}
            exp_annotations:
              summary: s cannot load version 1 of model damaged.
              runbook: docs/operations/runbook.md#shardbagversionnotloaded
          - exp_labels: {job: shardbag, instance: s, model: evicted, severity: warning}
            exp_annotations:
              summary: s cannot load any version of model evicted.
              runbook: docs/operations/runbook.md#shardbagversionnotloaded
          - exp_labels: {job: shardbag, instance: s, model: stale, severity: warning}
            exp_annotations:
              summary: s cannot load version 3 of model stale.
              runbook: docs/operations/runbook.md#shardbagversionnotloaded

  - name: a lost shard raises one alert, however many models it held
    interval: 1m
    input_series:
      - {series: 'shardbag_model_available{job="shardbag", model="a"}', values: 0x10}
      - {series: 'shardbag_replicas{job="shardbag", model="a", shard="0"}', values: 2x10}
      - {series: 'shardbag_replicas{job="shardbag", model="a", shard="1"}', values: 0x10}
      - {series: 'shardbag_model_available{job="shardbag", model="b"}', values: 0x10}
      - {series: 'shardbag_replicas{job="shardbag", model="b", shard="0"}', values: 2x10}
      - {series: 'shardbag_replicas{job="shardbag", model="b", shard="1"}', values: 0x10}
    alert_rule_test:
      - {alertname: ShardbagModelUnavailable, eval_time: 5m}
      - alertname: ShardbagShardDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: shardbag, shard: "1", severity: critical}
            exp_annotations:
              summary: Shard 1 has no live replica.
              runbook: docs/operations/runbook.md#shardbagsharddown
