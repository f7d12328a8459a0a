# A Hub id, or a folder in a mounted volume.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A branch, tag or commit. Pin a commit, so that every pod loads the same weights.
revision: ""
# The name that clients use. Default: model.
servedModelName: ""
# More flags for `nybble serve`, such as [--bits, 4, --max-model-len, 8192]. They win over the chart's own.
args: []
# More variables, as in a container's `env`.
env: []

image:
  # No image is published. Build the Dockerfile and push it to your registry.
  repository: nybble
  # Default: the chart's appVersion with -cuda, or with -cpu if gpus is 0.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Copies of the model. Autoscaling takes its place.
replicas: 1
# Machines that one copy is spread over. 2 or more needs the LeaderWorkerSet controller.
nodes: 1
# GPUs of each pod, with a rank on each. 0 serves on the CPU.
gpus: 1
gpuResource: nvidia.com/gpu
# Default: a stage for each node. The ranks of a stage are its tensor ranks.
pipelineParallelSize: 0
# Of each pod, besides its GPUs. On a CPU, the limits decide the threads and the KV cache.
resources:
  requests:
    cpu: 2
    memory: 8Gi
# /dev/shm, through which the ranks of a pod talk. What is used counts as the pod's memory.
sharedMemory: 8Gi

# Existing Secrets. Without a key, anything that reaches the Service may use it.
apiKey:
  # An empty name is refused, since it is usually a variable that was never set.
  secretName: null
  key: api-key
hubToken:
  secretName: ""
  key: hub-token

# /cache holds downloads, quantized models and compiled kernels.
cache:
  # An existing PersistentVolumeClaim, ReadWriteMany if pods run on several machines.
  # Without one, each pod has an empty folder and downloads again.
  claimName: ""

# A Job runs `nybble quantize` into the claim before each install and upgrade, unless its output is there.
# The pods serve that output.
quantize:
  enabled: false
  args: [--bits, 4]
  gpus: 1 # at most `gpus`; 0 uses the CPU

# How long downloading, loading and compiling may take before the pod is restarted.
startupSeconds: 3600
# A pod that is told to stop first serves on while it is taken out of the Service, and then drains.
# Its grace period is the sum and 10 seconds.
preStopSeconds: 10
drainSeconds: 60

# No surge, since that needs a spare GPU. With one replica, an upgrade then interrupts the service.
rollout:
  maxSurge: 0
  maxUnavailable: 1
disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 8000
  annotations: {}

autoscaling:
  enabled: false
  # keda asks Prometheus itself. hpa needs prometheus-adapter to offer the two gauges as pod metrics.
  kind: keda
  prometheusUrl: "" # for keda
  minReplicas: 1
  maxReplicas: 4
  # Targets for the mean of a replica.
  queueDepth: 5
  kvUsage: 0.8
  # A replica is slow to start, so it is kept this long after the load falls.
  scaleDownSeconds: 600

# These two need the Prometheus Operator. The labels are for its selectors.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
# The rules watch every nybble that Prometheus scrapes, so one release needs them.
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Needs the Gateway API Inference Extension, and the Service of an endpoint picker that you run.
inferencePool:
  enabled: false
  endpointPicker: ""
  endpointPickerPort: 9002

# Any UID works. Set these three to null where the cluster assigns them, as OpenShift does.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
podLabels: {}
podAnnotations: {}
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
volumes: []
volumeMounts: []
