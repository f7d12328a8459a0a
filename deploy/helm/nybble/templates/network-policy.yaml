{{- $policy := .Values.networkPolicy | default dict -}}
{{- if and (include "nybble.isEnabled" .) $policy.enabled -}}
{{- $limitsEgress := kindIs "slice" $policy.egress -}}
{{- $ownPods := list (dict "podSelector" (dict "matchLabels" (include "nybble.labels" . | fromYaml))) -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "nybble.name" . }}
  {{- include "nybble.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "nybble.labels" . | nindent 6 }}
  policyTypes: [Ingress{{ if $limitsEgress }}, Egress{{ end }}]
  ingress:
    {{- /* To Kubernetes, an empty list would mean everyone. */}}
    - from: {{- $policy.from | default (list (dict "podSelector" dict)) | toYaml | nindent 8 }}
      ports:
        - {port: {{ include "nybble.port" . }}, protocol: TCP}
    # Ranks on several machines talk on ports that they pick.
    - from: {{- toYaml $ownPods | nindent 8 }}
    {{- with $policy.extraIngress }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- if $limitsEgress }}
  egress:
    - to: {{- toYaml $ownPods | nindent 8 }}
    - ports: # DNS
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- with $policy.egress }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- end }}
{{- end }}
