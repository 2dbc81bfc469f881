{{- define "outbox.probes" -}}
ports:
  - {name: http, containerPort: {{ int .Values.listen.port }}}
startupProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
{{- end -}}

{{- $toml := include "outbox.toml" . -}}
{{- $spec := include "outbox.spread" (list . "relay") | fromYaml -}}
{{- $_ := set $spec "terminationGracePeriodSeconds" (add .Values.shutdownSeconds 10) -}}
{{- $own := dict "podAnnotations" (dict "checksum/config" (sha256sum $toml)) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "outbox.metadata" (list . "relay" "") | nindent 2 }}
data:
  outbox.toml: |
    {{- $toml | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "outbox.metadata" (list . "relay" "") | nindent 2 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  minReadySeconds: 5
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "outbox.selector" (list . "relay") | nindent 6 }}
  template:
    {{- include "outbox.pod" (dict "root" . "component" "relay" "args" (list "relay") "own" $own "spec" $spec "container" (include "outbox.probes" . | fromYaml)) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "outbox.metadata" (list . "relay" "") | nindent 2 }}
spec:
  clusterIP: None
  # A relay that is not ready has the metrics that say why.
  publishNotReadyAddresses: true
  selector:
    {{- include "outbox.selector" (list . "relay") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.listen.port }}, targetPort: http}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "outbox.metadata" (list . "relay" "") | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.podDisruptionBudget.maxUnavailable }}
  # A database outage makes every relay unready, and must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "outbox.selector" (list . "relay") | nindent 6 }}
{{- end }}
