# Values that copy a checkpoint from object storage before each pod starts. rclone also reads GCS and Azure.
model: /models/checkpoint
servedModelName: smol-4bit

volumes:
  - {name: models, emptyDir: {}}
volumeMounts:
  - {name: models, mountPath: /models, readOnly: true}

initContainers:
  - name: fetch
    image: rclone/rclone:1
    args: [copy, "store:my-bucket/smol-4bit", /models/checkpoint]
    env:
      - {name: HOME, value: /tmp}
      - {name: RCLONE_CONFIG_STORE_TYPE, value: s3}
      - {name: RCLONE_CONFIG_STORE_PROVIDER, value: AWS}
      - {name: RCLONE_CONFIG_STORE_ENV_AUTH, value: "true"}
    # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION. With workload identity, set serviceAccountName instead.
    envFrom:
      - secretRef: {name: object-storage, optional: true}
    volumeMounts:
      - {name: models, mountPath: /models}
      - {name: tmp, mountPath: /tmp}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
