{{- if .Values.quantize.enabled -}}
{{- $_ := required "quantize writes to a volume that the servers share. Set cache.claimName." .Values.cache.claimName -}}
{{- $name := printf "%s-quantize-%s" (include "nybble.name" .) (include "nybble.recipe" .) -}}
{{- $gpus := min .Values.quantize.gpus .Values.gpus -}}
{{- /* An upgrade with the same recipe must not wait for a GPU that the old pods hold. */ -}}
{{- if not (and .Release.IsUpgrade (lookup "batch/v1" "Job" .Release.Namespace $name | dig "status" "succeeded" 0)) -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  labels: {{- include "nybble.labels" . | nindent 4 }}
  annotations:
    # As a hook, it ends before any server takes a GPU.
    helm.sh/hook: pre-install,pre-upgrade
spec:
  backoffLimit: 3 # each try resumes the last
  template: {{- include "nybble.pod" (dict "root" . "component" "quantize" "gpus" $gpus) | nindent 4 }}
          command:
            - sh
            - -c
            - test -f "$0/nybble.json" || exec nybble quantize --output "$0" "$@"
            - /cache/quantized/{{ include "nybble.recipe" . }}
          args:
            - {{ quote .Values.model }}
            {{- with .Values.revision }}
            - {{ print "--revision=" . | quote }}
            {{- end }}
            - --device={{ eq $gpus 0 | ternary "cpu" "cuda" }}
            {{- with .Values.quantize.args }}{{ include "nybble.arguments" . | trim | nindent 12 }}{{ end }}
{{- end }}
{{- end }}
