# Pods on several nodes mount both, so name a storage class that allows it if the default does not.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dts-stream-state
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dts-stream-models
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
