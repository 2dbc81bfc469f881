# Prometheus, alerts, a dashboard, traces by OTLP, and scaling on backlog.
config:
  destinations:
    stream: {type: kafka, topics: ["*"], bootstrap_servers: "kafka:9092"}
env:
  - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector.monitoring.svc:4318"}
  - {name: OTEL_METRICS_EXPORTER, value: none}  # Prometheus scrapes them instead.
serviceMonitor:
  enabled: true
  labels: {release: prometheus}
alerts:
  enabled: true
  labels: {release: prometheus}
  runbookUrl: https://git.example.com/outbox-relay/docs/runbook.md
dashboard: {enabled: true}
keda: {enabled: true, maxReplicas: 6}
