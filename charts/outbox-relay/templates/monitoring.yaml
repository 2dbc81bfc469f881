{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "outbox.metadata" (list . "relay" "" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "outbox.selector" (list . "relay") | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}

{{- if .Values.alerts.enabled }}
{{- $scope := printf "namespace=%q,job=%q" .Release.Namespace (include "outbox.fullname" .) }}
{{- $rules := .Files.Get "files/alerts.yaml"
  | replace "$SCOPE" $scope
  | replace "$LATE" (int .Values.alerts.lateSeconds | toString)
  | fromYamlArray }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "outbox.metadata" (list . "relay" "" .Values.alerts.labels) | nindent 2 }}
spec:
  groups:
    - name: outbox-relay
      rules:
        {{- range $rules }}
        {{- if not (has .alert $.Values.alerts.disabled) }}
        {{- $_ := set .annotations "runbook_url" (print $.Values.alerts.runbookUrl .annotations.runbook_url) }}
        {{- list . | toYaml | nindent 8 }}
        {{- end }}
        {{- end }}
{{- end }}

{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "outbox.metadata" (list . "dashboard" "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  outbox-relay.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
