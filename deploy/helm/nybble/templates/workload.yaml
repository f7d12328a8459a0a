{{- include "nybble.checkKey" . -}}
{{- $workload := include "nybble.workload" . | fromYaml -}}
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata:
  name: {{ $workload.name }}
  labels: {{- include "nybble.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- if eq $workload.kind "Deployment" }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{- toYaml .Values.rollout | nindent 6 }}
  selector:
    matchLabels: {{- include "nybble.serverLabels" . | nindent 6 }}
  template: {{- include "nybble.servingPod" (dict "root" . "component" "server") | nindent 4 }}
  {{- else }}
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
