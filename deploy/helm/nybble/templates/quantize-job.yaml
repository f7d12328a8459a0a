{{- if and (include "nybble.isEnabled" .) .Values.quantize.enabled -}}
{{- $claimName := required "quantize writes to a volume that the servers share. Set cache.claimName." .Values.cache.claimName -}}
{{- $recipe := include "nybble.recipe" . -}}
{{- $claimId := lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claimName | dig "metadata" "uid" "" -}}
{{- $name := printf "%s-quantize-%s" (include "nybble.name" .) (list $recipe $claimName $claimId | toJson | sha256sum | trunc 10) -}}
{{- /* Only a pod can see whether the output is there, so the Job always runs. If it has succeeded on this claim
       before, it probably has no work, and must not wait for a GPU that the old pods hold. */ -}}
{{- $hasSucceeded := and .Release.IsUpgrade (lookup "batch/v1" "Job" .Release.Namespace $name | dig "status" "succeeded" 0) -}}
{{- $wantedGpus := min .Values.quantize.gpus .Values.gpus -}}
{{- $gpus := empty $hasSucceeded | ternary $wantedGpus 0 | int -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  {{- /* As a hook, it ends before any server takes a GPU. */}}
  {{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" }}
  {{- include "nybble.metadata" (dict "root" . "annotations" $hook) | nindent 2 }}
spec:
  backoffLimit: 3 # each try resumes the last
  template: {{- include "nybble.pod" (dict "root" . "component" "quantize" "gpus" $gpus) | nindent 4 }}
            {{- if lt $gpus (int $wantedGpus) }}
            - {name: GAVE_UP_GPU, value: "1"}
            {{- end }}
          command:
            - sh
            - -c
            - | {{- .Files.Get "scripts/quantize.sh" | trim | nindent 14 }}
            - /cache/quantized/{{ $recipe }}
          args:
            - {{ quote .Values.model }}
            {{- with .Values.revision }}
            - {{ print "--revision=" . | quote }}
            {{- end }}
            - --device={{ eq $gpus 0 | ternary "cpu" "cuda" }}
            {{- with .Values.quantize.args }}{{ include "nybble.arguments" . | trim | nindent 12 }}{{ end }}
{{- end }}
