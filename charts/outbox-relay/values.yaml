# docs/deployment.md explains these. ci/ has whole examples.

image:
  repository: outbox-relay  # Build the Dockerfile and push it to your own registry.
  tag: ""                   # Default: the chart's appVersion.
  digest: ""                # Used in place of the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# An existing Secret that holds the PostgreSQL URL.
database:
  existingSecret: outbox-database
  key: url

# outbox.toml, as YAML. It becomes a ConfigMap: write secrets as ${NAME}, and supply them below.
config:
  schema: outbox
  log_format: json
  destinations: {}

# For every pod, the migration's too, so they may name only what exists before the release does.
env: []      # Kubernetes EnvVars, such as OTEL_EXPORTER_OTLP_ENDPOINT.
envFrom: []  # - secretRef: {name: outbox-secrets}
mounts: []   # - {secret: kafka-tls, path: /etc/kafka-tls}, or configMap in place of secret.

replicas: 2
# How long a stopping relay waits for sends in flight. The pod gets ten seconds more.
shutdownSeconds: 25
# Probes and metrics. In an IPv6 cluster, use "[::]".
listen: {host: 0.0.0.0, port: 9464}
resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}
podDisruptionBudget: {enabled: true, maxUnavailable: 1}

nameOverride: ""
fullnameOverride: ""
serviceAccountName: ""  # An existing account, for workload identity. No API token is mounted.
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []  # Default: spread over nodes and zones where possible.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# `outbox migrate`, before each install and upgrade.
migration:
  enabled: true
  database: {}  # existingSecret and key of a role that may create tables, if it is another.
  deadlineSeconds: 280
  podAnnotations: {}

# These two need the Prometheus Operator.
serviceMonitor: {enabled: false, interval: 30s, labels: {}}
alerts:
  enabled: false
  labels: {}
  runbookUrl: docs/runbook.md  # Where your team can open that page.
  lateSeconds: 300
  disabled: []  # Names of alerts to leave out.

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Scale on backlog, from `replicas` up.
keda:
  enabled: false
  maxReplicas: 8
  backlogPerReplica: 10000
  database: {}  # existingSecret and key of a read-only role, if it is another.

networkPolicy:
  enabled: false
  metricsFrom: []  # Peers that may scrape. Empty: this namespace's pods.
  egress: []       # Rules for PostgreSQL and the destinations; DNS is added. Empty: no limit.

# `outbox jobs serve MODULE`, in an image that has your code.
scheduler:
  enabled: false
  module: ""
  image: {}
  replicas: 2
  terminationGracePeriodSeconds: 60

# Commands wrapped in `outbox jobs run`, by name:
#   nightly-report: {schedule: "0 3 * * *", timeZone: Europe/Paris, command: [python, report.py]}
cronJobs: {}
