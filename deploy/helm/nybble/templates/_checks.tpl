{{/* Refuses values that were meant to set a key, and would leave the API open. */}}
{{- define "nybble.checkKey" -}}
{{- $secretName := .Values.apiKey.secretName -}}
{{- if and (kindIs "string" $secretName) (not (trim $secretName)) }}
{{- fail "apiKey.secretName is empty. Name a Secret, or set it to null for an API without a key." }}
{{- end }}
{{- if and (not $secretName) (ne .Values.apiKey.key "api-key") }}
{{- fail "apiKey.key names an entry of a Secret, and is not the key itself. Set apiKey.secretName." }}
{{- end }}
{{- end }}

{{/* Refuses flags with which no pod would ever become ready. */}}
{{- define "nybble.checkArguments" -}}
{{- if eq (include "nybble.flagValue" (dict "root" . "flag" "--ssl-cert-reqs")) "2" }}
{{- fail "With --ssl-cert-reqs 2 the probes would fail, since the kubelet has no client certificate. Check clients' certificates in the Ingress or a mesh." }}
{{- end }}
{{- if include "nybble.flagValue" (dict "root" . "flag" "--model") }}
{{- fail "args cannot hold --model. Set the value `model`." }}
{{- end }}
{{- end }}

{{/* Refuses a label that would take the place of one by which the chart finds its own pods. */}}
{{- define "nybble.checkLabels" -}}
{{- range $value := list "commonLabels" "podLabels" }}
{{- range $label := include "nybble.serverLabels" $ | fromYaml | keys }}
{{- if hasKey (get $.Values $value | default dict) $label }}
{{- fail (printf "%s cannot hold %s, since the chart selects its pods by it. Remove it." $value $label) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "nybble.checkAutoscaling" -}}
{{- $scaling := .Values.autoscaling -}}
{{- $toZero := eq (int $scaling.minReplicas) 0 -}}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above maxReplicas. Lower it." }}
{{- end }}
{{- $needsKeda := or $toZero $scaling.wakeQuery $scaling.extraTriggers $scaling.authenticationRef $scaling.authModes }}
{{- if and $needsKeda (ne $scaling.kind "keda") }}
{{- fail "minReplicas 0, wakeQuery, extraTriggers, authenticationRef and authModes need autoscaling.kind=keda." }}
{{- end }}
{{- if and $toZero (not $scaling.wakeQuery) (not $scaling.extraTriggers) }}
{{- fail "With no pod there is no queue to measure, so nothing would start one. Set autoscaling.wakeQuery or extraTriggers." }}
{{- end }}
{{- if and $scaling.wakeQuery (not $toZero) }}
{{- fail "autoscaling.wakeQuery starts the first replica. Set autoscaling.minReplicas=0, or leave it out." }}
{{- end }}
{{- if and $scaling.authModes (not $scaling.authenticationRef) }}
{{- fail "autoscaling.authModes needs credentials. Name a TriggerAuthentication in autoscaling.authenticationRef.name." }}
{{- end }}
{{- end }}
