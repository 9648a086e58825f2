# For `promtool test rules`. Each alert has series that should fire it, and some that should not.
rule_files: [../../deploy/chart/files/rules.yaml]

tests:
  - name: errors count the service's faults, not the callers'
    interval: 1m
    input_series:
      - {series: 'shardbag_requests_total{job="shardbag", namespace="bad", outcome="ok"}', values: 0+5820x20}
      - {series: 'shardbag_requests_total{job="shardbag", namespace="bad", outcome="unavailable"}', values: 0+60x20}
      - {series: 'shardbag_requests_total{job="shardbag", namespace="bad", outcome="deadline_exceeded"}', values: 0+60x20}
      - {series: 'shardbag_requests_total{job="shardbag", namespace="bad", outcome="internal"}', values: 0+60x20}
      - {series: 'shardbag_requests_total{job="shardbag", namespace="good", outcome="invalid_request"}', values: 0+5970x20}
      - {series: 'shardbag_requests_total{job="shardbag", namespace="good", outcome="internal"}', values: 0+30x20}
    promql_expr_test:
      - expr: job_outcome:shardbag_requests:rate5m{outcome="ok"} + 0
        eval_time: 10m
        exp_samples: [{labels: '{job="shardbag", namespace="bad", outcome="ok"}', value: 97}]
      - expr: job:shardbag_errors:ratio_rate5m + 0
        eval_time: 10m
        exp_samples:
          - {labels: '{job="shardbag", namespace="bad"}', value: 0.03}
          - {labels: '{job="shardbag", namespace="good"}', value: 0.005}
    alert_rule_test:
      - {alertname: ShardbagErrors, eval_time: 4m}
      - alertname: ShardbagErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: shardbag, namespace: bad, severity: critical}
            exp_annotations: {summary: 3% of lookups fail., runbook: docs/operations/runbook.md#shardbagerrors}

  - name: latency
    interval: 1m
    input_series:
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", namespace="bad", le="0.1"}', values: 0+5880x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", namespace="bad", le="0.25"}', values: 0+6000x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", namespace="bad", le="+Inf"}', values: 0+6000x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", namespace="good", le="0.1"}', values: 0+6000x20}
      - {series: 'shardbag_request_seconds_bucket{job="shardbag", namespace="good", le="+Inf"}', values: 0+6000x20}
    promql_expr_test:
      - expr: round(1000 * job:shardbag_request_seconds:p99_5m)
        eval_time: 10m
        exp_samples:
          - {labels: '{job="shardbag", namespace="bad"}', value: 175}
          - {labels: '{job="shardbag", namespace="good"}', value: 99}
    alert_rule_test:
      - {alertname: ShardbagSlowLookups, eval_time: 9m}
      - alertname: ShardbagSlowLookups
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: shardbag, namespace: bad, severity: warning}
            exp_annotations:
              summary: One lookup in a hundred takes over 175ms.
              runbook: docs/operations/runbook.md#shardbagslowlookups

  - name: replicas, as seen by the worst-placed router
    interval: 1m
    input_series:
      - {series: 'shardbag_replicas{job="shardbag", instance="r0", shard="0"}', values: 2x40}
      - {series: 'shardbag_replicas{job="shardbag", instance="r0", shard="1"}', values: 1x40}
      - {series: 'shardbag_replicas{job="shardbag", instance="r0", shard="2"}', values: 2x40}
      - {series: 'shardbag_replicas{job="shardbag", instance="r1", shard="2"}', values: 2 2 0x38}
    promql_expr_test:
      - expr: job_shard:shardbag_replicas:min + 0
        eval_time: 5m
        exp_samples:
          - {labels: '{job="shardbag", shard="0"}', value: 2}
          - {labels: '{job="shardbag", shard="1"}', value: 1}
          - {labels: '{job="shardbag", shard="2"}', value: 0}
    alert_rule_test:
      - {alertname: ShardbagShardDown, eval_time: 2m}
      - alertname: ShardbagShardDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: shardbag, shard: "2", severity: critical}
            exp_annotations:
              summary: Shard 2 has no live replica.
              runbook: docs/operations/runbook.md#shardbagsharddown
      - {alertname: ShardbagOneReplica, eval_time: 29m}
      - alertname: ShardbagOneReplica
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: shardbag, shard: "1", severity: warning}
            exp_annotations:
              summary: Shard 1 has only one live replica.
              runbook: docs/operations/runbook.md#shardbagonereplica

  - name: routers that are one ready, then none, then gone
    interval: 1m
    input_series:
      - {series: 'shardbag_ready{job="shardbag", instance="r0"}', values: 0x20 stale}
      - {series: 'shardbag_ready{job="shardbag", instance="r1"}', values: 1x10 0x9 stale}
    alert_rule_test:
      - {alertname: ShardbagNoRouter, eval_time: 15m}
      - alertname: ShardbagNoRouter
        eval_time: 18m
        exp_alerts: &no-router
          - exp_labels: {job: shardbag, severity: critical}
            exp_annotations:
              summary: No router is ready, or none can be scraped.
              runbook: docs/operations/runbook.md#shardbagnorouter
      - {alertname: ShardbagNoRouter, eval_time: 40m, exp_alerts: *no-router}

  - name: overload
    interval: 1m
    input_series:
      - {series: 'shardbag_requests_total{job="shardbag", namespace="bad", outcome="ok"}', values: 0+5400x20}
      - {series: 'shardbag_requests_total{job="shardbag", namespace="bad", outcome="overloaded"}', values: 0+600x20}
      - {series: 'shardbag_requests_total{job="shardbag", namespace="good", outcome="ok"}', values: 0+5970x20}
      - {series: 'shardbag_requests_total{job="shardbag", namespace="good", outcome="overloaded"}', values: 0+30x20}
    alert_rule_test:
      - {alertname: ShardbagOverloaded, eval_time: 4m}
      - alertname: ShardbagOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: shardbag, namespace: bad, severity: critical}
            exp_annotations:
              summary: 10% of lookups are refused for overload.
              runbook: docs/operations/runbook.md#shardbagoverloaded

  - name: GPU memory
    interval: 1m
    input_series:
      - {series: 'shardbag_shard_device_memory_used_bytes{job="shardbag", instance="full"}', values: 78x20}
      - {series: 'shardbag_shard_device_memory_total_bytes{job="shardbag", instance="full"}', values: 80x20}
      - {series: 'shardbag_shard_device_memory_used_bytes{job="shardbag", instance="fine"}', values: 75x20}
      - {series: 'shardbag_shard_device_memory_total_bytes{job="shardbag", instance="fine"}', values: 80x20}
    alert_rule_test:
      - {alertname: ShardbagGpuMemory, eval_time: 9m}
      - alertname: ShardbagGpuMemory
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: shardbag, instance: full, severity: warning}
            exp_annotations:
              summary: The GPU of full is 97.5% full.
              runbook: docs/operations/runbook.md#shardbaggpumemory

  - name: skew adds up a slot's replicas, and ignores an idle group and a quiet service
    interval: 1m
    input_series:
      - {series: 'shardbag_shard_info{job="shardbag", instance="a", shards="2", shard="0"}', values: 1x40}
      - {series: 'shardbag_shard_info{job="shardbag", instance="b", shards="2", shard="0"}', values: 1x40}
      - {series: 'shardbag_shard_info{job="shardbag", instance="c", shards="2", shard="1"}', values: 1x40}
      - {series: 'shardbag_shard_info{job="shardbag", instance="idle", shards="3", shard="2"}', values: 1x40}
      - {series: 'shardbag_shard_ids_total{job="shardbag", instance="a"}', values: 0+24000000x40}
      - {series: 'shardbag_shard_ids_total{job="shardbag", instance="b"}', values: 0+24000000x40}
      - {series: 'shardbag_shard_ids_total{job="shardbag", instance="c"}', values: 0+12000000x40}
      - {series: 'shardbag_shard_ids_total{job="shardbag", instance="idle"}', values: 0x40}
      - {series: 'shardbag_shard_info{job="shardbag", namespace="quiet", instance="a", shards="2", shard="0"}', values: 1x40}
      - {series: 'shardbag_shard_info{job="shardbag", namespace="quiet", instance="b", shards="2", shard="1"}', values: 1x40}
      - {series: 'shardbag_shard_ids_total{job="shardbag", namespace="quiet", instance="a"}', values: 0+600x40}
      - {series: 'shardbag_shard_ids_total{job="shardbag", namespace="quiet", instance="b"}', values: 0x40}
    promql_expr_test:
      - expr: job_shard:shardbag_shard_ids:rate5m{namespace="", shards="2"} + 0
        eval_time: 10m
        exp_samples:
          - {labels: '{job="shardbag", shards="2", shard="0"}', value: 800000}
          - {labels: '{job="shardbag", shards="2", shard="1"}', value: 200000}
    alert_rule_test:
      - {alertname: ShardbagSkew, eval_time: 29m}
      - alertname: ShardbagSkew
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: shardbag, shards: "2", shard: "0", severity: info}
            exp_annotations:
              summary: Shard 0 looks up 1.6 times the mean of rows.
              runbook: docs/operations/runbook.md#shardbagskew

  - name: a version that cannot be loaded, and one that loads at the second try
    interval: 1m
    input_series:
      - {series: 'shardbag_shard_wanted_version{job="shardbag", instance="stuck"}', values: 1200008x10}
      - {series: 'shardbag_shard_load_failed{job="shardbag", instance="stuck"}', values: 1x10}
      - {series: 'shardbag_shard_wanted_version{job="shardbag", instance="fine"}', values: 1200008x10}
      - {series: 'shardbag_shard_load_failed{job="shardbag", instance="fine"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: ShardbagVersionNotLoaded, eval_time: 1m}
      - alertname: ShardbagVersionNotLoaded
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: shardbag, instance: stuck, severity: warning}
            exp_annotations:
              summary: stuck cannot load version 1200008.
              runbook: docs/operations/runbook.md#shardbagversionnotloaded

  - name: certificates that near their end, have expired, were renewed, and have long to go
    interval: 1m
    input_series:
      - {series: 'shardbag_certificate_expiry_timestamp_seconds{job="shardbag", instance="near"}', values: 260400x30}
      - {series: 'shardbag_certificate_expiry_timestamp_seconds{job="shardbag", instance="over"}', values: 60x30}
      - {series: 'shardbag_certificate_expiry_timestamp_seconds{job="shardbag", instance="renewed"}', values: 260400x15 7776000x14}
      - {series: 'shardbag_certificate_expiry_timestamp_seconds{job="shardbag", instance="fine"}', values: 691200x30}
    alert_rule_test:
      - {alertname: ShardbagCertificateExpiring, eval_time: 9m}
      - alertname: ShardbagCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: shardbag, instance: near, severity: warning}
            exp_annotations:
              summary: The certificate that near serves expires in 3d 0h 0m 0s.
              runbook: docs/operations/runbook.md#shardbagcertificateexpiring
          - exp_labels: {job: shardbag, instance: over, severity: warning}
            exp_annotations:
              summary: The certificate that over serves has expired.
              runbook: docs/operations/runbook.md#shardbagcertificateexpiring
