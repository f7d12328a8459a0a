{{- $scaling := .Values.autoscaling -}}
{{- if and (include "nybble.isEnabled" .) $scaling.enabled -}}
{{- include "nybble.checkAutoscaling" . -}}
{{- $isKeda := eq $scaling.kind "keda" -}}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" (int $scaling.scaleDownSeconds)) -}}
{{- $targets := dict "nybble_requests_waiting" $scaling.queueDepth "nybble_kv_cache_usage_ratio" $scaling.kvUsage -}}
apiVersion: {{ $isKeda | ternary "keda.sh/v1alpha1" "autoscaling/v2" }}
kind: {{ $isKeda | ternary "ScaledObject" "HorizontalPodAutoscaler" }}
metadata:
  name: {{ include "nybble.name" . }}
  {{- include "nybble.metadata" (dict "root" .) | nindent 2 }}
spec:
  scaleTargetRef: {{- include "nybble.workload" . | nindent 4 }}
  {{- if $isKeda }}
  {{- $toZero := eq (int $scaling.minReplicas) 0 }}
  {{- $ours := printf `{namespace="%s", service="%s"}` .Release.Namespace (include "nybble.name" .) }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  {{- if $toZero }}
  cooldownPeriod: {{ int $scaling.scaleDownSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml $behavior | nindent 8 }}
  triggers:
    {{- range $metric, $target := $targets }}
    {{- include "nybble.trigger" (dict "root" $ "query" (printf "sum(%s%s)" $metric $ours) "threshold" $target) | nindent 4 }}
    {{- end }}
    {{- if $toZero }}
    {{- /* Any value above 0 keeps one replica, and none reaches this threshold, which would ask for a second. */}}
    {{- $never := "1000000000" }}
    {{- $answering := printf "sum(rate(nybble_requests_total%s[2m]))" $ours }}
    {{- $loading := printf "count(nybble_requests_running%s unless on (instance) nybble_info%s)" $ours $ours }}
    {{- range compact (list $scaling.wakeQuery $answering $loading) }}
    {{- include "nybble.trigger" (dict "root" $ "query" . "threshold" $never) | nindent 4 }}
    {{- end }}
    {{- end }}
    {{- with $scaling.extraTriggers }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- else }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{- toYaml $behavior | nindent 4 }}
  metrics:
    {{- range $metric, $target := $targets }}
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* One of KEDA's questions to Prometheus. Takes root, query and threshold. */}}
{{- define "nybble.trigger" -}}
{{- $scaling := .root.Values.autoscaling -}}
- type: prometheus
  metricType: AverageValue
  metadata:
    serverAddress: {{ required "KEDA asks Prometheus. Set autoscaling.prometheusUrl." $scaling.prometheusUrl | quote }}
    query: {{ quote .query }}
    threshold: {{ quote .threshold }}
    {{- /* Where a pod must always run, no data is a fault, and not an idle server. */}}
    ignoreNullValues: {{ eq (int $scaling.minReplicas) 0 | quote }}
    {{- with $scaling.authModes }}
    authModes: {{ quote . }}
    {{- end }}
  {{- with $scaling.authenticationRef }}
  authenticationRef: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
