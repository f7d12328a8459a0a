# Prometheus rules. The latency limits suit a chat; set them from your own load test.
groups:
  - name: nybble
    rules:
      - alert: NybbleDown
        expr: |
          group by (namespace, job) (max_over_time(nybble_requests_running{scales_to_zero=""}[1h]))
            unless group by (namespace, job) (nybble_info)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} ran within the last hour, but no replica has a model loaded."
      - alert: NybbleRestarting
        expr: changes(process_start_time_seconds[30m]) > 2 and on (job, instance) nybble_requests_running
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. The end of its last log says why."
      - alert: NybbleRequestsFailing
        expr: |
          sum by (namespace, job) (rate(nybble_requests_total{finish_reason="error"}[5m]))
            / sum by (namespace, job) (rate(nybble_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} end in an error."
      - alert: NybbleKeyFileUnusable
        expr: nybble_api_key_file_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its key file, so it still accepts the earlier keys."
      - alert: NybbleOverloaded
        expr: sum by (namespace, job) (rate(nybble_request_refusals_total{status=~"429|503"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} turns requests away. Add replicas."
      - alert: NybbleQueueLong
        expr: avg by (namespace, job) (nybble_requests_waiting) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} requests wait at each replica of {{ $labels.job }}. Add replicas."
      - alert: NybbleKvCacheFull
        expr: avg_over_time(nybble_kv_cache_usage_ratio[5m]) > 0.9 and rate(nybble_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} recomputes requests for lack of KV memory. Add replicas, or use fewer bits."
      - alert: NybbleFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, le) (rate(nybble_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 to {{ $labels.job }} waits {{ $value | humanizeDuration }} for its first token."
      - alert: NybbleTokensSlow
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, le) (rate(nybble_inter_token_latency_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One token in 20 from {{ $labels.job }} takes {{ $value | humanizeDuration }}."
