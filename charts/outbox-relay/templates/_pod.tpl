{{/*
The template of every pod in the chart. Takes a dict: root, component, args, and optionally
own (values that override the chart's: image, database, env, envFrom, resources, podAnnotations),
and spec and container (further fields).
*/}}
{{- define "outbox.pod" -}}
{{- $values := .root.Values -}}
{{- $own := .own | default dict -}}
{{- $isRelay := eq .component "relay" -}}
{{- $database := merge (dict) ($own.database | default dict) $values.database -}}
{{- $image := $values.image -}}
{{- with $own.image }}{{ $image = merge (dict) . (pick $values.image "repository" "pullPolicy") }}{{ end -}}
metadata:
  labels:
    {{- merge (include "outbox.selector" (list .root .component) | fromYaml) $values.podLabels | toYaml | nindent 4 }}
  {{- with merge (dict) ($own.podAnnotations | default dict) $values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- range list "serviceAccountName" "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- if get $values . }}
  {{- pick $values . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- toYaml .spec | nindent 2 }}
  containers:
    - name: {{ .component }}
      {{- if $image.digest }}
      image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
      {{- else }}
      image: {{ printf "%s:%s" $image.repository ($image.tag | default .root.Chart.AppVersion) | quote }}
      {{- end }}
      imagePullPolicy: {{ $image.pullPolicy }}
      command: [outbox]
      args: {{ toRawJson .args }}
      env:
        - name: OUTBOX_DATABASE_URL
          valueFrom:
            secretKeyRef:
              name: {{ $database.existingSecret | quote }}
              key: {{ $database.key | quote }}
        - name: OUTBOX_SCHEMA
          value: {{ $values.config.schema | default "outbox" | quote }}
        {{- if $isRelay }}
        - name: OUTBOX_CONFIG
          value: /etc/outbox/outbox.toml
        {{- else if eq .component "cronjob" }}
        {{- /* The Job's name ends in its scheduled time, however late the pod starts. */}}
        - name: OUTBOX_K8S_JOB
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['batch.kubernetes.io/job-name']
        {{- end }}
        {{- $env := concat $values.env ($own.env | default list) }}
        {{- range $index, $variable := $env }}
        {{- $overridden := false }}
        {{- range slice $env (add1 $index) }}{{ if eq .name $variable.name }}{{ $overridden = true }}{{ end }}{{ end }}
        {{- if not $overridden }}{{ list $variable | toYaml | nindent 8 }}{{ end }}
        {{- end }}
      {{- with concat $values.envFrom ($own.envFrom | default list) }}
      envFrom:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      resources:
        {{- $own.resources | default $values.resources | toYaml | nindent 8 }}
      securityContext:
        {{- toYaml $values.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- with .container }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $isRelay }}
        - {name: config, mountPath: /etc/outbox, readOnly: true}
        {{- end }}
        {{- range $index, $mount := $values.mounts }}
        - {name: mount-{{ $index }}, mountPath: {{ quote $mount.path }}, readOnly: true}
        {{- end }}
  volumes:
    - name: tmp
      emptyDir: {}
    {{- if $isRelay }}
    - name: config
      configMap:
        name: {{ include "outbox.fullname" .root | quote }}
    {{- end }}
    {{- range $index, $mount := $values.mounts }}
    - name: mount-{{ $index }}
      {{- if $mount.secret }}
      {{- /* Mode 0440: libpq refuses a private key that everyone can read. */}}
      secret: {secretName: {{ quote $mount.secret }}, defaultMode: 288}
      {{- else }}
      configMap: {name: {{ quote $mount.configMap }}}
      {{- end }}
    {{- end }}
{{- end -}}

{{/* (root, component) */}}
{{- define "outbox.spread" -}}
{{- $selector := dict "matchLabels" (include "outbox.selector" . | fromYaml) -}}
topologySpreadConstraints:
{{- range (first .).Values.topologySpreadConstraints | default (list (dict "topologyKey" "kubernetes.io/hostname") (dict "topologyKey" "topology.kubernetes.io/zone")) }}
  - {{ merge (dict) . (dict "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" $selector) | toJson }}
{{- end }}
{{- end -}}
