{{- if and (include "nybble.isEnabled" .) .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "nybble.name" . }}
  {{- include "nybble.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "nybble.serverLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if eq (include "nybble.scheme" .) "https" }}
      scheme: https
      tlsConfig: {{- required "To scrape over TLS, set serviceMonitor.tlsConfig." (.Values.serviceMonitor.tlsConfig | default nil) | toYaml | nindent 8 }}
      {{- end }}
      {{- if and .Values.autoscaling.enabled (eq (int .Values.autoscaling.minReplicas) 0) }}
      relabelings:
        - {action: replace, targetLabel: scales_to_zero, replacement: "true"} # for the NybbleDown alert
      {{- end }}
{{- end }}
{{- if and (include "nybble.isEnabled" .) .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "nybble.name" . }}
  {{- include "nybble.metadata" (dict "root" . "labels" .Values.alerts.labels) | nindent 2 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if and (include "nybble.isEnabled" .) .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "nybble.name" . }}-dashboard
  {{- include "nybble.metadata" (dict "root" . "labels" .Values.dashboard.labels) | nindent 2 }}
data: {{- (.Files.Glob "monitoring/dashboard.json").AsConfig | nindent 2 }}
{{- end }}
