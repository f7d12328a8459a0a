{{- if include "nybble.isEnabled" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "nybble.name" . }}
  {{- include "nybble.metadata" (dict "root" . "component" "server" "annotations" .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "nybble.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
{{- end }}
