{{/* Short enough for the suffixes of a LeaderWorkerSet's pods, and valid as a Service's name. */}}
{{- define "nybble.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (and (contains "nybble" $name) (regexMatch "^[a-z]" $name)) }}{{ $name = print "nybble-" $name }}{{ end -}}
{{- if gt (len $name) 36 }}{{ $name = print (trunc 29 $name) "-" (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "nybble.labels" -}}
app.kubernetes.io/name: nybble
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The pods that answer HTTP: not a group's workers, nor the Job's. */}}
{{- define "nybble.serverLabels" -}}
{{ include "nybble.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* A LeaderWorkerSet makes a headless Service under its own name, which must not be ours. */}}
{{- define "nybble.workload" -}}
{{- if gt (int .Values.nodes) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
name: {{ include "nybble.name" . }}-group
{{- else -}}
apiVersion: apps/v1
kind: Deployment
name: {{ include "nybble.name" . }}
{{- end }}
{{- end }}

{{- define "nybble.image" -}}
{{- $tag := .Values.image.tag | default (print .Chart.AppVersion (int .Values.gpus | eq 0 | ternary "-cpu" "-cuda")) -}}
{{ .Values.image.repository }}:{{ $tag }}
{{- end }}

{{/* Names the quantized copy, so that another model, recipe, image or volume of inputs makes another. */}}
{{- define "nybble.recipe" -}}
{{- $v := .Values -}}
{{- $facts := list $v.model $v.revision $v.quantize.args (include "nybble.image" .) -}}
{{- $arguments := list $v.model $v.quantize.args | toJson -}}
{{- range $mount := $v.volumeMounts }}
{{- range $volume := $v.volumes }}
{{- if and (eq $volume.name $mount.name) (contains (trimSuffix "/" $mount.mountPath) $arguments) }}
{{- $facts = concat $facts (list $mount $volume) }}
{{- with dig "configMap" "name" "" $volume }}
{{- $facts = append $facts (pick (lookup "v1" "ConfigMap" $.Release.Namespace .) "data" "binaryData") }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- $facts | toJson | sha256sum | trunc 10 }}
{{- end }}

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

{{/* A list of arguments. Helm reads numbers as floats, and would print a large one as 1e+09. */}}
{{- define "nybble.arguments" -}}
{{- range . }}
- {{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}
{{- end }}

{{/* What all pods share, ending inside the container. Takes root, component and gpus. */}}
{{- define "nybble.pod" -}}
{{- $v := .root.Values -}}
metadata:
  labels:
    {{- include "nybble.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .component }}
    {{- with $v.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $v.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- if eq .component "quantize" }}
  restartPolicy: Never
  {{- else }}
  terminationGracePeriodSeconds: {{ add $v.preStopSeconds $v.drainSeconds 10 }}
  {{- end }}
  securityContext:
    {{- $fixed := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") "fsGroupChangePolicy" "OnRootMismatch" }}
    {{- mergeOverwrite $fixed ($v.podSecurityContext | default dict) | toYaml | nindent 4 }}
  {{- range $field := list "serviceAccountName" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" }}
  {{- with get $v $field }}{{ dict $field . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- $affinity := deepCopy ($v.affinity | default dict) }}
  {{- if eq .component "quantize" }}
  {{- /* A ReadWriteOnce claim can be mounted only beside the servers that hold it. */}}
  {{- $servers := dict "matchLabels" (include "nybble.serverLabels" .root | fromYaml) }}
  {{- $term := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $servers) }}
  {{- $affinity = merge $affinity (dict "podAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $term))) }}
  {{- end }}
  {{- with $affinity }}
  affinity: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $v.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  volumes:
    - name: cache
      {{- with $v.cache.claimName }}
      persistentVolumeClaim:
        claimName: {{ quote . }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: tmp
      emptyDir: {}
    - name: shm
      emptyDir:
        medium: Memory
        sizeLimit: {{ $v.sharedMemory }}
    {{- with $v.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
  containers:
    - name: nybble
      image: {{ include "nybble.image" .root | quote }}
      imagePullPolicy: {{ $v.image.pullPolicy }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      {{- $resources := deepCopy ($v.resources | default dict) }}
      {{- if int .gpus }}
      {{- $gpus := dict $v.gpuResource (int .gpus) }}
      {{- $resources = mergeOverwrite $resources (dict "requests" $gpus "limits" (deepCopy $gpus)) }}
      {{- end }}
      resources: {{- toYaml $resources | nindent 8 }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        {{- with $v.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
      env:
        - {name: HF_HOME, value: /cache/huggingface}
        - {name: NYBBLE_CACHE_DIR, value: /cache/nybble}
        {{- if and $v.apiKey.secretName (eq .component "server") }}
        - name: NYBBLE_API_KEY
          valueFrom:
            secretKeyRef: {name: {{ quote $v.apiKey.secretName }}, key: {{ quote $v.apiKey.key }}}
        {{- end }}
        {{- if $v.hubToken.secretName }}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote $v.hubToken.secretName }}, key: {{ quote $v.hubToken.key }}}
        {{- end }}
        {{- if and (gt (int $v.nodes) 1) (ne .component "quantize") }}
        # torchrun would otherwise kill its ranks 30 seconds into the drain.
        - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "{{ add $v.drainSeconds 8 }}"}
        {{- end }}
        {{- with $v.env }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}

{{/* A pod that runs `nybble serve`. Takes root, and the component: server or worker. */}}
{{- define "nybble.servingPod" -}}
{{- $v := .root.Values -}}
{{- $perPod := max 1 $v.gpus -}}
{{- $ranks := mul $perPod $v.nodes -}}
{{- $stages := int ($v.pipelineParallelSize | default $v.nodes) -}}
{{- if mod $ranks $stages }}
{{- fail (printf "pipelineParallelSize %d does not divide the %d ranks. Change it, gpus or nodes." $stages $ranks) }}
{{- end -}}
{{ include "nybble.pod" (dict "root" .root "component" .component "gpus" $v.gpus) }}
      {{- if gt (int $v.nodes) 1 }}
      command:
        - torchrun
        - --nnodes=$(LWS_GROUP_SIZE)
        - --node-rank=$(LWS_WORKER_INDEX)
        - --nproc-per-node={{ $perPod }}
        - --master-addr=$(LWS_LEADER_ADDRESS)
        - --master-port=29500
        - --rdzv-conf=timeout={{ int $v.startupSeconds }}
        - --module
        - --
        - nybble
      {{- else }}
      command: [nybble]
      {{- end }}
      args:
        - serve
        {{- if $v.quantize.enabled }}
        - /cache/quantized/{{ include "nybble.recipe" .root }}
        {{- else }}
        - {{ quote $v.model }}
        {{- with $v.revision }}
        - {{ print "--revision=" . | quote }}
        {{- end }}
        {{- end }}
        - {{ print "--served-model-name=" ($v.servedModelName | default $v.model) | quote }}
        - "--host=::"
        - --port=8000
        - --device={{ int $v.gpus | eq 0 | ternary "cpu" "cuda" }}
        - --tensor-parallel-size={{ div $ranks $stages }}
        - --pipeline-parallel-size={{ $stages }}
        - --shutdown-timeout={{ int $v.drainSeconds }}
        - --log-format=json
        {{- with $v.args }}{{ include "nybble.arguments" . | trim | nindent 8 }}{{ end }}
      {{- if int $v.preStopSeconds }}
      lifecycle:
        preStop:
          sleep: {seconds: {{ int $v.preStopSeconds }}}
      {{- end }}
      {{- if eq .component "server" }}
      ports:
        - {name: http, containerPort: 8000}
      startupProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 3
        failureThreshold: {{ div (add $v.startupSeconds 4) 5 }}
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 3
      livenessProbe:
        httpGet: {path: /livez, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
      {{- end }}
{{- end }}
