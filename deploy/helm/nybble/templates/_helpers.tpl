{{/* Empty only for `enabled: false`. After `helm upgrade --reuse-values`, any newer value may be absent. */}}
{{- define "nybble.isEnabled" -}}
{{ if ne (toString .Values.enabled) "false" }}true{{ end }}
{{- end }}

{{/* The chart's name, which in an umbrella chart is its alias. */}}
{{- define "nybble.appName" -}}
{{ .Values.nameOverride | default .Chart.Name | lower | replace "_" "-" }}
{{- end }}

{{/* Short enough for the suffixes of a LeaderWorkerSet's pods, and valid as a Service's name. */}}
{{- define "nybble.name" -}}
{{- $app := include "nybble.appName" . -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (and (contains $app $name) (regexMatch "^[a-z]" $name)) }}{{ $name = print $app "-" $name }}{{ end -}}
{{- if gt (len $name) 36 }}{{ $name = print (trunc 29 $name) "-" (sha256sum $name | trunc 6) }}{{ end -}}
{{- .Values.fullnameOverride | default $name -}}
{{- end }}

{{/* Selects every pod of the release. Selectors cannot change, so commonLabels are not among these. */}}
{{- define "nybble.labels" -}}
app.kubernetes.io/name: {{ include "nybble.appName" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The pods that answer HTTP: not a group's workers, nor the Job's. */}}
{{- define "nybble.serverLabels" -}}
{{ include "nybble.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* The labels and annotations of an object or a pod. Takes root, and may take component, labels and annotations. */}}
{{- define "nybble.metadata" -}}
{{- $v := .root.Values -}}
{{- $labels := include "nybble.labels" .root | fromYaml -}}
{{- with .component }}{{ $_ := set $labels "app.kubernetes.io/component" . }}{{ end -}}
labels: {{- merge $labels (.labels | default dict) ($v.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with merge dict (.annotations | default dict) ($v.commonAnnotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A LeaderWorkerSet makes a headless Service under its own name, which must not be ours. */}}
{{- define "nybble.workload" -}}
{{- if gt (int .Values.nodes) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
name: {{ include "nybble.name" . }}-group
{{- else -}}
apiVersion: apps/v1
kind: Deployment
name: {{ include "nybble.name" . }}
{{- end }}
{{- end }}

{{- define "nybble.image" -}}
{{- $tag := .Values.image.tag | default (print .Chart.AppVersion (int .Values.gpus | eq 0 | ternary "-cpu" "-cuda")) -}}
{{- $registry := (.Values.global).imageRegistry -}}
{{- $hasRegistry := regexMatch "^([^/]*[.:][^/]*|localhost)/" .Values.image.repository -}}
{{ if and $registry (not $hasRegistry) }}{{ trimSuffix "/" $registry }}/{{ end }}{{ .Values.image.repository }}:{{ $tag }}
{{- end }}

{{/* Names the quantized copy, so that another model, recipe, image or source of inputs makes another. */}}
{{- define "nybble.recipe" -}}
{{- $v := .Values -}}
{{- $facts := list $v.model $v.revision $v.quantize.args (include "nybble.image" .) -}}
{{- with $v.initContainers }}{{ $facts = append $facts . }}{{ end -}}
{{- $arguments := list $v.model $v.quantize.args | toJson -}}
{{- range $mount := $v.volumeMounts }}
{{- range $volume := $v.volumes }}
{{- if and (eq $volume.name $mount.name) (contains (trimSuffix "/" $mount.mountPath) $arguments) }}
{{- $facts = concat $facts (list $mount $volume) }}
{{- with dig "configMap" "name" "" $volume }}
{{- $facts = append $facts (pick (lookup "v1" "ConfigMap" $.Release.Namespace .) "data" "binaryData") }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- $facts | toJson | sha256sum | trunc 10 }}
{{- end }}

{{/* A list of arguments. Helm reads numbers as floats, and would print a large one as 1e+09. */}}
{{- define "nybble.arguments" -}}
{{- range . }}
- {{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}
{{- end }}

{{/* The last value that `args` gives a flag, or nothing. Takes root and flag. */}}
{{- define "nybble.flagValue" -}}
{{- $value := "" -}}
{{- $previous := "" -}}
{{- range .root.Values.args }}
{{- $parts := regexSplit "=" (toString .) 2 }}
{{- $name := first $parts | replace "_" "-" }}
{{- $hasValue := eq (len $parts) 2 }}
{{- if eq $previous $.flag }}{{ $value = toString . }}{{ end }}
{{- if and (eq $name $.flag) $hasValue }}{{ $value = last $parts }}{{ end }}
{{- $previous = $hasValue | ternary "" $name }}
{{- end }}
{{- $value }}
{{- end }}

{{/* The port that the server listens on. The Service and the probes follow a --port in `args`. */}}
{{- define "nybble.port" -}}
{{ include "nybble.flagValue" (dict "root" . "flag" "--port") | atoi | default 8000 }}
{{- end }}

{{/* http or https. */}}
{{- define "nybble.scheme" -}}
{{- $certificate := include "nybble.flagValue" (dict "root" . "flag" "--ssl-certfile") -}}
{{ or (.Values.tls).secretName $certificate | empty | ternary "http" "https" }}
{{- end }}
