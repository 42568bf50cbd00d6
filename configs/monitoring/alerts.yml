groups:
  - name: tempoact
    rules:
      - alert: TempoactDown
        # In Kubernetes, a Pod that has gone is no longer scraped, so its `up` goes too.
        expr: >-
          up{job="tempoact"} == 0
          or absent(up{job="tempoact"})
          or (max by (job, namespace, service) (last_over_time(up{job="tempoact"}[1h]))
          unless on (namespace, service) up{job="tempoact"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.instance $labels.service $labels.job }} does not answer scrapes."

      - alert: TempoactNoWorker
        expr: tempoact_workers{state="ready"} == 0
        for: 5m # a large model takes minutes to load
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no worker that takes sessions."

      - alert: TempoactModelShortOfWorkers
        expr: tempoact_model_demand_workers / sum without (version) (tempoact_model_workers) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} needs more workers than it has."

      - alert: TempoactUpgradeUnfinished
        expr: count without (version) (tempoact_model_workers) > 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} still runs an old version."

      - alert: TempoactSessionsLost
        expr: increase(tempoact_closes_total{reason=~"lost|poisoned"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} ended sessions as {{ $labels.reason }}."

      - alert: TempoactStoreFailing
        expr: increase(tempoact_closes_total{reason="store_failed"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} ended named sessions, because its store failed."

      - alert: TempoactDeadlinesMissed
        expr: >-
          sum without (worker) (rate(tempoact_deadline_misses_total[5m]))
          / rate(tempoact_chunks_total[5m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of chunks are late on {{ $labels.instance }}."

      - alert: TempoactSlowActions
        expr: histogram_quantile(0.95, rate(tempoact_action_latency_seconds_bucket[5m])) > 2.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Action p95 is {{ $value | humanizeDuration }} on {{ $labels.instance }}."

      - alert: TempoactRejectingSessions
        expr: rate(tempoact_admissions_total{outcome="rejected"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps turning sessions away."

      - alert: TempoactWorkersFailing
        expr: increase(tempoact_worker_failures_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.instance }} fail repeatedly. Its log has the causes."

      - alert: TempoactHandoffsAborted
        expr: increase(tempoact_handoffs_total{outcome="aborted"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Handoffs on {{ $labels.instance }} fail repeatedly."

      - alert: TempoactGraphFallbacks
        expr: rate(tempoact_graph_fallbacks_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.instance }} runs without its CUDA Graphs."

      - alert: TempoactDeviceSaturated
        expr: rate(tempoact_device_busy_seconds_total[5m]) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.instance }} has no time to spare."
