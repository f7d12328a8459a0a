{{- if and (include "nybble.isEnabled" .) .Values.inferencePool.enabled -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "nybble.name" . }}
  {{- include "nybble.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "nybble.serverLabels" . | nindent 6 }}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: {{ required "A pool needs its picker's Service. Set inferencePool.endpointPicker." .Values.inferencePool.endpointPicker | quote }}
    port:
      number: {{ int .Values.inferencePool.endpointPickerPort }}
{{- end }}
