# The output of: helm template nybble deploy/helm/nybble --set apiKey.secretName=nybble,cache.claimName=nybble-cache
---
# Source: nybble/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nybble
  labels:
    app.kubernetes.io/instance: nybble
    app.kubernetes.io/name: nybble
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: nybble
      app.kubernetes.io/instance: "nybble"
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [server, worker]}

---
# Source: nybble/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: nybble
  labels:
    app.kubernetes.io/component: server
    app.kubernetes.io/instance: nybble
    app.kubernetes.io/name: nybble
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: nybble
    app.kubernetes.io/instance: "nybble"
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 8000, targetPort: http}

---
# Source: nybble/templates/workload.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nybble
  labels:
    app.kubernetes.io/instance: nybble
    app.kubernetes.io/name: nybble
spec:
  replicas: 1
  minReadySeconds: 0
  progressDeadlineSeconds: 4200
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: nybble
      app.kubernetes.io/instance: "nybble"
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/component: server
        app.kubernetes.io/instance: nybble
        app.kubernetes.io/name: nybble
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: "nybble-cache"
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 8Gi
        # As a file, and not a variable, a key can change while the pod runs.
        - name: nybble-api-keys
          secret:
            secretName: "nybble"
            items: [{key: "api-key", path: keys}]
      containers:
        - name: nybble
          image: "nybble:0.1.0-cuda"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: 2
              memory: 8Gi
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: nybble-api-keys, mountPath: /secrets/api, readOnly: true}
          env:
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: NYBBLE_CACHE_DIR, value: /cache/nybble}
          command: [nybble]
          args:
            - serve
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--served-model-name=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--host=::"
            - --port=8000
            - --device=cuda
            - --tensor-parallel-size=1
            - --pipeline-parallel-size=1
            - --shutdown-timeout=60
            - --log-format=json
            - --api-key-file=/secrets/api/keys
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: http, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 5
