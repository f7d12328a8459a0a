{{- $scaling := .Values.autoscaling -}}
{{- if $scaling.enabled -}}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above maxReplicas. Lower it." }}
{{- end -}}
{{- $isKeda := eq $scaling.kind "keda" -}}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" (int $scaling.scaleDownSeconds)) -}}
{{- $targets := dict "nybble_requests_waiting" $scaling.queueDepth "nybble_kv_cache_usage_ratio" $scaling.kvUsage -}}
apiVersion: {{ $isKeda | ternary "keda.sh/v1alpha1" "autoscaling/v2" }}
kind: {{ $isKeda | ternary "ScaledObject" "HorizontalPodAutoscaler" }}
metadata:
  name: {{ include "nybble.name" . }}
  labels: {{- include "nybble.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {{- include "nybble.workload" . | nindent 4 }}
  {{- if $isKeda }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml $behavior | nindent 8 }}
  triggers:
    {{- range $metric, $target := $targets }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "KEDA asks Prometheus. Set autoscaling.prometheusUrl." $scaling.prometheusUrl | quote }}
        query: sum({{ $metric }}{namespace="{{ $.Release.Namespace }}", service="{{ include "nybble.name" $ }}"})
        threshold: {{ quote $target }}
        ignoreNullValues: "false" # no data is a fault, not an idle server
    {{- end }}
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
