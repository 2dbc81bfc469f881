{{- /* On a first install this runs before the release's other objects exist, so it uses none. */ -}}
{{- if .Values.migration.enabled -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "outbox.metadata" (list . "migrate" "-migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  activeDeadlineSeconds: {{ int .Values.migration.deadlineSeconds }}
  template:
    {{- include "outbox.pod" (dict "root" . "component" "migrate" "args" (list "migrate") "own" .Values.migration "spec" (dict "restartPolicy" "Never")) | nindent 4 }}
{{- end }}
