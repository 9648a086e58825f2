# Routers and shards are scraped as one job. The chart narrows each selector to its own release.
groups:
  - name: shardbag
    rules:
      - record: job_outcome:shardbag_requests:rate5m
        expr: |
          sum by (namespace, job, outcome) (rate(shardbag_requests_total{job="shardbag"}[5m]))

      # A caller's own mistakes do not count, and overload has an alert of its own.
      - record: job:shardbag_errors:ratio_rate5m
        expr: |
          sum by (namespace, job) (
            job_outcome:shardbag_requests:rate5m{job="shardbag", outcome=~"unavailable|deadline_exceeded|internal"}
          )
          / sum by (namespace, job) (job_outcome:shardbag_requests:rate5m{job="shardbag"})

      - record: job:shardbag_request_seconds:p99_5m
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, job, le) (rate(shardbag_request_seconds_bucket{job="shardbag"}[5m]))
          )

      # As seen by the router that sees the fewest.
      - record: job_shard:shardbag_replicas:min
        expr: |
          min by (namespace, job, shard) (shardbag_replicas{job="shardbag"})

      # `shards`, the size of the plan, keeps the two groups of a resharding apart.
      - record: job_shard:shardbag_shard_ids:rate5m
        expr: |
          sum by (namespace, job, shards, shard) (
            rate(shardbag_shard_ids_total{job="shardbag"}[5m])
            * on (namespace, job, instance) group_left (shards, shard) shardbag_shard_info{job="shardbag"}
          )

      - alert: ShardbagErrors
        expr: |
          job:shardbag_errors:ratio_rate5m{job="shardbag"} > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of lookups fail."
          runbook: docs/operations/runbook.md#shardbagerrors

      - alert: ShardbagSlowLookups
        expr: |
          job:shardbag_request_seconds:p99_5m{job="shardbag"} > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One lookup in a hundred takes over {{ $value | humanizeDuration }}."
          runbook: docs/operations/runbook.md#shardbagslowlookups

      - alert: ShardbagShardDown
        expr: |
          job_shard:shardbag_replicas:min{job="shardbag"} == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} has no live replica."
          runbook: docs/operations/runbook.md#shardbagsharddown

      # A router that has never had a complete model reports no replicas at all.
      - alert: ShardbagNoRouter
        expr: |
          max by (namespace, job) (shardbag_ready{job="shardbag"}) == 0
          or absent(shardbag_ready{job="shardbag"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router is ready, or none can be scraped.
          runbook: docs/operations/runbook.md#shardbagnorouter

      - alert: ShardbagOverloaded
        expr: |
          sum by (namespace, job) (job_outcome:shardbag_requests:rate5m{job="shardbag", outcome="overloaded"})
          / sum by (namespace, job) (job_outcome:shardbag_requests:rate5m{job="shardbag"}) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of lookups are refused for overload."
          runbook: docs/operations/runbook.md#shardbagoverloaded

      - alert: ShardbagGpuMemory
        expr: |
          shardbag_shard_device_memory_used_bytes{job="shardbag"}
          / shardbag_shard_device_memory_total_bytes{job="shardbag"} > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The GPU of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
          runbook: docs/operations/runbook.md#shardbaggpumemory

      # Skew does no harm while even the busiest shard has little to do.
      - alert: ShardbagSkew
        expr: |
          (job_shard:shardbag_shard_ids:rate5m{job="shardbag"} > 100000)
          / ignoring (shard) group_left ()
          avg without (shard) (job_shard:shardbag_shard_ids:rate5m{job="shardbag"}) > 1.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: 'Shard {{ $labels.shard }} looks up {{ printf "%.1f" $value }} times the mean of rows.'
          runbook: docs/operations/runbook.md#shardbagskew

      - alert: ShardbagVersionNotLoaded
        expr: |
          shardbag_shard_wanted_version{job="shardbag"}
          and shardbag_shard_load_failed{job="shardbag"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot load version {{ printf "%.0f" $value }}.'
          runbook: docs/operations/runbook.md#shardbagversionnotloaded

  # Leave this group out if you run one replica by choice.
  - name: shardbag-redundancy
    rules:
      - alert: ShardbagOneReplica
        expr: |
          job_shard:shardbag_replicas:min{job="shardbag"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} has only one live replica."
          runbook: docs/operations/runbook.md#shardbagonereplica
