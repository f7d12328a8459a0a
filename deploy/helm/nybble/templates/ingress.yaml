{{- $ingress := .Values.ingress | default dict -}}
{{- if and (include "nybble.isEnabled" .) $ingress.enabled -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "nybble.name" . }}
  {{- include "nybble.metadata" (dict "root" . "annotations" $ingress.annotations) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range $ingress.hosts | default (list dict) }}
    - http:
        paths:
          {{- /* /metrics and the probes need no key, so by default they stay inside the cluster. */}}
          {{- range .paths | default (list (dict "path" "/v1")) }}
          - path: {{ quote .path }}
            pathType: {{ .pathType | default "Prefix" }}
            backend:
              service:
                name: {{ include "nybble.name" $ }}
                port: {name: http}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
