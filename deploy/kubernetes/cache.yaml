# A volume for models and compiled kernels that outlives pods and releases.
# Pods on several machines need ReadWriteMany, and a storageClassName that offers it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: nybble-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 200Gi
