{{/* What all pods share, ending inside the container. Takes root, component and gpus. */}}
{{- define "nybble.pod" -}}
{{- $v := .root.Values -}}
{{- $isJob := eq .component "quantize" -}}
{{- $hasKey := and $v.apiKey.secretName (eq .component "server") -}}
{{- /* The Job is placed as the servers are, except where it has values of its own. */ -}}
{{- $placement := pick $v "resources" "nodeSelector" "tolerations" "affinity" | deepCopy -}}
{{- range $field := list "resources" "nodeSelector" "tolerations" "affinity" }}
{{- $own := index $v.quantize $field }}
{{- if and $isJob (not (kindIs "invalid" $own)) }}{{ $_ := set $placement $field (deepCopy $own) }}{{ end }}
{{- end -}}
{{- $metadata := dict "root" .root "component" .component "labels" $v.podLabels "annotations" $v.podAnnotations -}}
metadata: {{- include "nybble.metadata" $metadata | nindent 2 }}
spec:
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- if $isJob }}
  restartPolicy: Never
  {{- else }}
  terminationGracePeriodSeconds: {{ add $v.preStopSeconds $v.drainSeconds 10 }}
  {{- end }}
  securityContext:
    {{- $fixed := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") "fsGroupChangePolicy" "OnRootMismatch" }}
    {{- mergeOverwrite $fixed ($v.podSecurityContext | default dict) | toYaml | nindent 4 }}
  {{- range $field := list "serviceAccountName" "runtimeClassName" "priorityClassName" "initContainers" }}
  {{- with get $v $field }}{{ dict $field . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- range $field := list "nodeSelector" "tolerations" }}
  {{- with get $placement $field }}{{ dict $field . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- if and $v.topologySpreadConstraints (not $isJob) }}
  {{- $alike := set (include "nybble.labels" .root | fromYaml) "app.kubernetes.io/component" .component }}
  topologySpreadConstraints:
    {{- range $v.topologySpreadConstraints }}
    {{- $selector := .labelSelector | default (dict "matchLabels" $alike) }}
    - {{ set (deepCopy .) "labelSelector" $selector | toYaml | indent 6 | trim }}
    {{- end }}
  {{- end }}
  {{- $affinity := $placement.affinity | default dict }}
  {{- if $isJob }}
  {{- /* A ReadWriteOnce claim can be mounted only beside the servers that hold it. */}}
  {{- $servers := dict "matchLabels" (include "nybble.serverLabels" .root | fromYaml) }}
  {{- $term := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $servers) }}
  {{- $affinity = merge $affinity (dict "podAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $term))) }}
  {{- end }}
  {{- with $affinity }}
  affinity: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with concat ($v.image.pullSecrets | default list) (($v.global).imagePullSecrets | default list) }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ kindIs "string" . | ternary (dict "name" .) . | dig "name" "" | quote }}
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
    {{- if $hasKey }}
    # As a file, and not a variable, a key can change while the pod runs.
    - name: nybble-api-keys
      secret:
        secretName: {{ quote $v.apiKey.secretName }}
        items: [{key: {{ quote $v.apiKey.key }}, path: keys}]
    {{- end }}
    {{- if and ($v.tls).secretName (not $isJob) }}
    - name: nybble-tls
      secret: {secretName: {{ quote ($v.tls).secretName }}}
    {{- end }}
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
      {{- $resources := $placement.resources | default dict }}
      {{- if int .gpus }}
      {{- $gpus := dict $v.gpuResource (int .gpus) }}
      {{- $resources = mergeOverwrite $resources (dict "requests" $gpus "limits" (deepCopy $gpus)) }}
      {{- end }}
      resources: {{- toYaml $resources | nindent 8 }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        {{- if $hasKey }}
        - {name: nybble-api-keys, mountPath: /secrets/api, readOnly: true}
        {{- end }}
        {{- if and ($v.tls).secretName (not $isJob) }}
        - {name: nybble-tls, mountPath: /secrets/tls, readOnly: true}
        {{- end }}
        {{- with $v.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $v.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      env:
        - {name: HF_HOME, value: /cache/huggingface}
        - {name: NYBBLE_CACHE_DIR, value: /cache/nybble}
        {{- if $v.hubToken.secretName }}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote $v.hubToken.secretName }}, key: {{ quote $v.hubToken.key }}}
        {{- end }}
        {{- if and (gt (int $v.nodes) 1) (not $isJob) }}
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
        {{- if and $v.apiKey.secretName (eq .component "server") }}
        {{- /* An image too old to know this flag refuses it. It would ignore a variable, and serve without a key. */}}
        - --api-key-file=/secrets/api/keys
        {{- end }}
        {{- if ($v.tls).secretName }}
        - --ssl-certfile=/secrets/tls/tls.crt
        - --ssl-keyfile=/secrets/tls/tls.key
        {{- end }}
        {{- with $v.args }}{{ include "nybble.arguments" . | trim | nindent 8 }}{{ end }}
      {{- if int $v.preStopSeconds }}
      lifecycle:
        preStop:
          sleep: {seconds: {{ int $v.preStopSeconds }}}
      {{- end }}
      {{- if eq .component "server" }}
      {{- $scheme := include "nybble.scheme" .root | upper }}
      ports:
        - {name: http, containerPort: {{ include "nybble.port" .root }}}
      startupProbe:
        httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
        periodSeconds: 5
        timeoutSeconds: 3
        failureThreshold: {{ div (add $v.startupSeconds 4) 5 }}
      readinessProbe:
        httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
        periodSeconds: 5
        timeoutSeconds: 3
      livenessProbe:
        httpGet: {path: /livez, port: http, scheme: {{ $scheme }}}
        periodSeconds: 10
        timeoutSeconds: 5
      {{- end }}
    {{- with $v.extraContainers }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
