{{- define "outbox.egress" -}}
policyTypes: [Ingress, Egress]
egress:
{{- with .Values.networkPolicy.egress }}
  - ports:
      - {port: 53, protocol: UDP}
      - {port: 53, protocol: TCP}
  {{- toYaml . | nindent 2 }}
{{- else }}
  - {}
{{- end }}
{{- end -}}

{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "outbox.metadata" (list . "relay" "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "outbox.releaseLabels" . | nindent 6 }}
  ingress:
    - from: {{ .Values.networkPolicy.metricsFrom | default (list (dict "podSelector" (dict))) | toJson }}
      ports:
        - {port: {{ int .Values.listen.port }}, protocol: TCP}
  {{- include "outbox.egress" . | nindent 2 }}
{{- if .Values.migration.enabled }}
---
# The migration runs before the policy above exists, perhaps in a namespace that denies by default.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "outbox.metadata" (list . "migrate" "-migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  podSelector:
    matchLabels:
      {{- include "outbox.selector" (list . "migrate") | nindent 6 }}
  {{- include "outbox.egress" . | nindent 2 }}
{{- end }}
{{- end }}
