# For the `condition` of an umbrella chart. With false, nothing is installed.
enabled: true
# An umbrella chart's own values. Of them, imageRegistry and imagePullSecrets are used.
global: {}
# In place of the chart's name in labels and names, and in place of the objects' whole name.
nameOverride: ""
fullnameOverride: ""
# On every object and pod.
commonLabels: {}
commonAnnotations: {}

# A Hub id, or a folder or GGUF file in a mounted volume. The quantize Job takes no GGUF.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A branch, tag or commit. Pin a commit, so that every pod loads the same weights.
revision: ""
# The name that clients use. Default: model.
servedModelName: ""
# More flags for `nybble serve`, such as [--bits, 4, --max-model-len, 8192]. They win over the chart's own.
args: []
# More variables, as in a container's `env` and `envFrom`.
env: []
envFrom: []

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
  key: api-key # the Secret's entry, with one key on each line
hubToken:
  secretName: ""
  key: hub-token
# A Secret of type kubernetes.io/tls, with which the pods themselves speak HTTPS.
tls:
  secretName: ""

# /cache holds downloads, quantized models, compiled kernels and, on a CPU, the weight cache. A mixture of experts that
# exceeds the memory limit runs from that, and any other model with the args [--weight-cache=on].
# It takes up to 50 GB, or --weight-cache-bytes.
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
  # Each of these is the servers' while it is null.
  resources: null
  nodeSelector: null
  tolerations: null
  affinity: null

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
# How long a new pod must stay ready before the rollout goes on.
minReadySeconds: 0
disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  annotations: {}
  # Such as [{host: llm.example.com}]. Default: any host.
  # A host's `paths` default to [{path: /v1, pathType: Prefix}]. The path / also opens the chat page and /metrics.
  hosts: []
  tls: [] # as in an Ingress

networkPolicy:
  enabled: false
  # Who may reach the API and /metrics, as in a NetworkPolicy's `from`. Default: the pods of this namespace.
  from: []
  extraIngress: [] # more rules, such as for a sidecar's port
  # null allows everything. A list of rules allows only those, DNS, and traffic between ranks.
  egress: null

autoscaling:
  enabled: false
  # keda asks Prometheus itself. hpa needs prometheus-adapter to offer the two gauges as pod metrics.
  kind: keda
  minReplicas: 1 # 0 needs keda, and wakeQuery or extraTriggers
  maxReplicas: 4
  # Targets for the mean of a replica.
  queueDepth: 5
  kvUsage: 0.8
  # A replica is slow to start, so it is kept this long after the load falls.
  scaleDownSeconds: 600
  # The rest is for keda.
  prometheusUrl: ""
  # If Prometheus wants credentials: a TriggerAuthentication, as {name: prometheus}, and its modes, such as bearer.
  authenticationRef: {}
  authModes: ""
  # A query that is above 0 while requests arrive and no pod runs, such as your gateway's rate of requests.
  wakeQuery: ""
  extraTriggers: [] # as in a ScaledObject

# These two need the Prometheus Operator. The labels are for its selectors.
serviceMonitor:
  enabled: false
  interval: 15s
  tlsConfig: {} # as in a ServiceMonitor, if the pods speak HTTPS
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
# One without a labelSelector spreads this release's pods.
topologySpreadConstraints: []
volumes: []
volumeMounts: []
# They run before the server and before the Job, and may mount `cache`, `tmp` or one of `volumes`.
initContainers: []
# They run beside the server, and not in the Job, which they would keep from ending.
extraContainers: []
