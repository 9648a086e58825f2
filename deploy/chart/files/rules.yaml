# Routers and shards are scraped as one job. The chart narrows each selector to its own release.
# Every rule also takes series with no `model` label, which is all that release 0.1.0 reports.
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

      - record: job_model_outcome:shardbag_requests:rate5m
        expr: |
          sum by (namespace, job, model, outcome) (rate(shardbag_requests_total{job="shardbag"}[5m]))

      # Lookups that end before their model is known have no `model`. Nearly all of those fail, so
      # they are taken as a share of all lookups, and not of each other.
      - record: job_model_outcome:shardbag_requests:ratio_rate5m
        expr: |
          job_model_outcome:shardbag_requests:rate5m{job="shardbag"}
          / ignoring (outcome) group_left () (
            sum without (outcome) (job_model_outcome:shardbag_requests:rate5m{job="shardbag", model!=""})
            or sum without (model, outcome) (job_model_outcome:shardbag_requests:rate5m{job="shardbag"})
          )

      - record: job_model:shardbag_errors:ratio_rate5m
        expr: |
          sum without (outcome) (
            job_model_outcome:shardbag_requests:ratio_rate5m{job="shardbag", outcome=~"unavailable|deadline_exceeded|internal"}
          )

      - record: job_model:shardbag_request_seconds:p99_5m
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, job, model, le) (rate(shardbag_request_seconds_bucket{job="shardbag"}[5m]))
          )

      # As seen by the router that sees the fewest. A replica counts while it holds any model, so a
      # lost shard raises one alert, and one model's trouble does not pass for a lost shard.
      - record: job_shard:shardbag_replicas:min
        expr: |
          min by (namespace, job, shard) (max without (model) (shardbag_replicas{job="shardbag"}))

      # `shards`, the size of the plan, keeps the two groups of a resharding apart.
      - record: job_shard:shardbag_shard_ids:rate5m
        expr: |
          sum by (namespace, job, shards, shard) (
            rate(shardbag_shard_ids_total{job="shardbag"}[5m])
            * on (namespace, job, instance) group_left (shards, shard) shardbag_shard_info{job="shardbag"}
          )

      - alert: ShardbagErrors
        expr: |
          job_model:shardbag_errors:ratio_rate5m{job="shardbag"} > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of lookups{{ with $labels.model }} of model {{ . }}{{ end }} fail."
          runbook: docs/operations/runbook.md#shardbagerrors

      - alert: ShardbagSlowLookups
        expr: |
          job_model:shardbag_request_seconds:p99_5m{job="shardbag"} > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One lookup in a hundred{{ with $labels.model }} of model {{ . }}{{ end }} takes over {{ $value | humanizeDuration }}."
          runbook: docs/operations/runbook.md#shardbagslowlookups

      - alert: ShardbagShardDown
        expr: |
          job_shard:shardbag_replicas:min{job="shardbag"} == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} has no live replica."
          runbook: docs/operations/runbook.md#shardbagsharddown

      # It has been served, or has failed to load: a new model that is still loading is no fault.
      - alert: ShardbagModelUnavailable
        expr: |
          min by (namespace, job, model) (shardbag_model_available{job="shardbag"}) == 0
          and on (namespace, job, model) (
            shardbag_replicas{job="shardbag"} == 0 or shardbag_shard_load_failed{job="shardbag"} == 1
          )
          unless on (namespace, job) job_shard:shardbag_replicas:min{job="shardbag"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} cannot be served."
          runbook: docs/operations/runbook.md#shardbagmodelunavailable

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
          sum without (outcome) (
            job_model_outcome:shardbag_requests:ratio_rate5m{job="shardbag", outcome="overloaded"}
          ) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of lookups{{ with $labels.model }} of model {{ . }}{{ end }} are refused for overload."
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

      # The version is 0 for a model of a root that is unreadable, or was given no memory.
      - alert: ShardbagVersionNotLoaded
        expr: |
          shardbag_shard_wanted_version{job="shardbag"}
          and shardbag_shard_load_failed{job="shardbag"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot load
            {{ if $value }}version {{ printf "%.0f" $value }}{{ else }}any version{{ end }}
            {{- with $labels.model }} of model {{ . }}{{ end }}.
          runbook: docs/operations/runbook.md#shardbagversionnotloaded

      # cert-manager renews a 90-day certificate 30 days before its end. The chart can set the hours.
      - alert: ShardbagCertificateExpiring
        expr: |
          min by (namespace, job, instance) (shardbag_certificate_expiry_timestamp_seconds{job="shardbag"})
          - time() < 168 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The certificate that {{ $labels.instance }} serves
            {{ if gt $value 0.0 }}expires in {{ $value | humanizeDuration }}{{ else }}has expired{{ end }}.
          runbook: docs/operations/runbook.md#shardbagcertificateexpiring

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
