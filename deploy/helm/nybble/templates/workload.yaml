{{- if include "nybble.isEnabled" . -}}
{{- include "nybble.checkKey" . -}}
{{- include "nybble.checkLabels" . -}}
{{- include "nybble.checkArguments" . -}}
{{- $workload := include "nybble.workload" . | fromYaml -}}
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata:
  name: {{ $workload.name }}
  {{- include "nybble.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- if eq $workload.kind "Deployment" }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds .Values.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {{- toYaml .Values.rollout | nindent 6 }}
  selector:
    matchLabels: {{- include "nybble.serverLabels" . | nindent 6 }}
  template: {{- include "nybble.servingPod" (dict "root" . "component" "server") | nindent 4 }}
  {{- else }}
  {{- if .Values.minReadySeconds }}
  {{- fail "A LeaderWorkerSet has no minReadySeconds. With several nodes, leave it at 0." }}
  {{- end }}
  # The leader is ready only once its workers have joined, so they must not wait for that.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- toYaml .Values.rollout | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ int .Values.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "nybble.servingPod" (dict "root" . "component" "server") | nindent 6 }}
    workerTemplate: {{- include "nybble.servingPod" (dict "root" . "component" "worker") | nindent 6 }}
  {{- end }}
{{- end }}
