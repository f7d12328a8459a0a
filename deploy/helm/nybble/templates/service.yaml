apiVersion: v1
kind: Service
metadata:
  name: {{ include "nybble.name" . }}
  labels: {{- include "nybble.serverLabels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "nybble.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
