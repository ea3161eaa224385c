# Resolves to every worker pod, for Prometheus's DNS discovery or a ServiceMonitor.
apiVersion: v1
kind: Service
metadata:
  name: dts-stream-metrics
  labels: {app.kubernetes.io/part-of: dts-stream}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/part-of: dts-stream, app.kubernetes.io/component: worker}
  ports: [{name: metrics, port: 9464}]
---
# Flink's REST port and Beam's worker pool run any code that they are sent, and ask for no password.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dts-stream
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: dts-stream}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: dts-stream}
    - ports: [{port: 8081}]
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: flink-kubernetes-operator}
    - ports: [{port: 9464}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
