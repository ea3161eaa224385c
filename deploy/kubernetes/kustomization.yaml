# kubectl apply -k deploy/kubernetes, once the Flink Kubernetes Operator is installed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dts-stream
resources: [cluster.yaml, job.yaml, network.yaml, storage.yaml]

# Set newName to where you pushed the images.
images:
  - {name: dts-stream-worker, newName: registry.example.com/dts-stream, newTag: cpu}
  - {name: dts-stream-client, newName: registry.example.com/dts-stream, newTag: client}

configMapGenerator:
  - name: dts-stream
    files: [config.toml]
    literals: ["BOOTSTRAP_SERVERS=kafka:9092", "MODEL=/models/current"]
