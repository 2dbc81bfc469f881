{{- if .Values.keda.enabled -}}
{{- $keda := .Values.keda -}}
{{- if or (lt (int .Values.replicas) 1) (lt (int $keda.maxReplicas) (int .Values.replicas)) -}}
{{- fail "With KEDA, replicas is the minimum. Set it between 1 and keda.maxReplicas." -}}
{{- end -}}
{{- $database := merge (dict) $keda.database .Values.database -}}
{{- $name := include "outbox.fullname" . | quote -}}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "outbox.metadata" (list . "relay" "") | nindent 2 }}
spec:
  secretTargetRef:
    - parameter: connection
      name: {{ quote $database.existingSecret }}
      key: {{ quote $database.key }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "outbox.metadata" (list . "relay" "") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}
  minReplicaCount: {{ int .Values.replicas }}
  maxReplicaCount: {{ int $keda.maxReplicas }}
  triggers:
    - type: postgresql
      authenticationRef:
        name: {{ $name }}
      metadata:
        targetQueryValue: {{ int $keda.backlogPerReplica | quote }}
        query: |
          {{- .Files.Get "files/backlog.sql" | trim
            | replace "{schema}" (.Values.config.schema | default "outbox" | quote)
            | replace "{limit}" (mul $keda.maxReplicas $keda.backlogPerReplica | toString)
            | nindent 10 }}
{{- end }}
