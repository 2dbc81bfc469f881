{{- define "outbox.name" -}}
{{- default .Chart.Name .Values.nameOverride -}}
{{- end -}}

{{- define "outbox.fullname" -}}
{{- $name := include "outbox.name" . -}}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{- include "outbox.fit" (list 52 (default $full .Values.fullnameOverride | replace "." "-")) -}}
{{- end -}}

{{/* (limit, name). A name that must be cut ends in a hash, so that two long ones stay apart. */}}
{{- define "outbox.fit" -}}
{{- $limit := first . -}}
{{- $name := last . -}}
{{- if gt (len $name) $limit -}}
{{- printf "%s-%s" (trunc (int (sub $limit 9)) $name | trimSuffix "-") (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "outbox.releaseLabels" -}}
app.kubernetes.io/name: {{ include "outbox.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* (root, component) */}}
{{- define "outbox.selector" -}}
{{ include "outbox.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* (root, component, name suffix, optional further labels) */}}
{{- define "outbox.metadata" -}}
{{- $root := first . -}}
name: {{ include "outbox.fit" (list 52 (print (include "outbox.fullname" $root) (index . 2))) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "outbox.selector" (list $root (index . 1)) | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
  {{- range slice . 3 }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end -}}

{{/* Helm's own toToml writes 5 as 5.0, which librdkafka's integer properties refuse. */}}
{{- define "outbox.tomlValue" -}}
{{- if kindIs "map" . -}}
  {{- $pairs := list -}}
  {{- range $key, $value := . -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $pairs = append $pairs (printf "%s = %s" (toRawJson $key) (include "outbox.tomlValue" $value)) -}}
    {{- end -}}
  {{- end -}}
  { {{ join ", " $pairs }} }
{{- else if kindIs "slice" . -}}
  [{{ range $index, $item := . }}{{ if $index }}, {{ end }}{{ include "outbox.tomlValue" $item }}{{ end }}]
{{- else -}}
  {{- toRawJson . -}}
{{- end -}}
{{- end -}}

{{- define "outbox.tomlTable" -}}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{ toRawJson $key }} = {{ include "outbox.tomlValue" $value }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "outbox.toml" -}}
{{- if not .Values.config.destinations -}}
{{- fail "config.destinations is empty, so the relay would deliver nothing. Add one: the chart's ci/ folder has examples." -}}
{{- end -}}
listen = "{{ .Values.listen.host }}:{{ int .Values.listen.port }}"
shutdown_timeout = "{{ int .Values.shutdownSeconds }}s"
{{- include "outbox.tomlTable" (omit .Values.config "destinations") }}
{{- range $name, $destination := .Values.config.destinations }}
{{- with $destination }}

[destinations.{{ toRawJson $name }}]
{{- include "outbox.tomlTable" . }}
{{- end }}
{{- end }}
{{- end -}}
