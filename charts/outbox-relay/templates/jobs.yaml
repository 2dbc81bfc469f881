{{- if .Values.scheduler.enabled }}
{{- $scheduler := .Values.scheduler }}
{{- $module := required "scheduler.module is empty. Name the Python module that defines your jobs." $scheduler.module }}
{{- $spec := include "outbox.spread" (list . "scheduler") | fromYaml }}
{{- $_ := set $spec "terminationGracePeriodSeconds" (int $scheduler.terminationGracePeriodSeconds) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "outbox.metadata" (list . "scheduler" "-scheduler") | nindent 2 }}
spec:
  replicas: {{ int $scheduler.replicas }}
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "outbox.selector" (list . "scheduler") | nindent 6 }}
  template:
    {{- include "outbox.pod" (dict "root" . "component" "scheduler" "args" (list "jobs" "serve" $module) "own" $scheduler "spec" $spec) | nindent 4 }}
{{- end }}

{{- range $name, $job := .Values.cronJobs }}
{{- $zone := $job.timeZone | default "UTC" }}
{{- $args := concat (list "jobs" "run" $name "--cron" $job.schedule "--tz" $zone) ($job.options | default list) (list "--") $job.command }}
{{- $spec := dict "restartPolicy" "Never" "terminationGracePeriodSeconds" (int (dig "terminationGracePeriodSeconds" 60 $job)) }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "outbox.metadata" (list $ "cronjob" (print "-" $name)) | nindent 2 }}
spec:
  schedule: {{ quote $job.schedule }}
  timeZone: {{ quote $zone }}
  suspend: {{ $job.suspend | default false }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: {{ int (dig "backoffLimit" 3 $job) }}
      {{- with $job.deadlineSeconds }}
      activeDeadlineSeconds: {{ int . }}
      {{- end }}
      template:
        {{- include "outbox.pod" (dict "root" $ "component" "cronjob" "args" $args "own" $job "spec" $spec) | nindent 8 }}
{{- end }}
