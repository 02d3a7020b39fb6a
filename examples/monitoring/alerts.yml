groups:
  - name: graphtok
    rules:
      - alert: GraphtokFrontendDown
        expr: up{job="graphtok"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: GraphtokWrongIds
        expr: sum by (instance, model) (graphtok_mismatches_total) > 0
        labels: {severity: critical}
        annotations:
          summary: "The verifier found a wrong prompt for {{ $labels.model }}, which now takes a slower, exact path."
          description: "The log of {{ $labels.instance }} gives the place. Report it, and add capacity meanwhile."

      - alert: GraphtokRequestsFailing
        expr: >-
          sum by (model) (rate(dynamo_frontend_requests_total{job="graphtok", error_type=~"internal|overload|unavailable"}[5m]))
          / sum by (model) (rate(dynamo_frontend_requests_total{job="graphtok"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."

      - alert: GraphtokQueueFull
        # A full queue refuses a request before its model is read.
        expr: sum by (instance) (rate(dynamo_frontend_model_rejection_total{job="graphtok", model="unknown_model"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests that it cannot tokenize in time. Add cores or pods."

      - alert: GraphtokReplicaDown
        expr: graphtok_replicas{state="down"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the replicas of {{ $labels.instance }} are not serving."

      - alert: GraphtokGpuFailed
        expr: >-
          sum by (instance) (increase(graphtok_gpu_failures_total[15m])) > 0
          or (sum by (instance) (graphtok_gpu_failures_total) > 0 unless on (instance) graphtok_engine{engine="gpu"} > 0)
        labels: {severity: warning}
        annotations:
          summary: "The GPU of {{ $labels.instance }} has failed. Requests use the CPU until it is back."

      - alert: GraphtokManyHandOvers
        expr: >-
          sum by (instance) (rate(graphtok_handovers_total[15m]))
          / sum by (instance) (rate(dynamo_frontend_requests_started_total{job="graphtok"}[15m])) > 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} hands {{ $value | humanizePercentage }} of its requests to stock Dynamo."
          description: "They cost more, and share one process. graphtok_handovers_total gives the reasons."
