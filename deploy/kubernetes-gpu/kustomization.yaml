# kubectl apply -k deploy/kubernetes-gpu: the manifests of ../kubernetes, with a GPU for each worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]

# Set newName to where you pushed the image.
images:
  - {name: dts-stream-cuda, newName: registry.example.com/dts-stream, newTag: cuda}

patches:
  - target: {kind: FlinkDeployment}
    patch: |-
      - op: add
        path: /spec/taskManager/podTemplate/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      - op: replace
        path: /spec/taskManager/podTemplate/spec/containers/1/image
        value: dts-stream-cuda
      - op: add
        path: /spec/taskManager/podTemplate/spec/containers/1/resources/limits/nvidia.com~1gpu
        value: 1
  # A worker whose GPU does not work then fails, where it would have run on its CPU.
  - target: {kind: Deployment, name: dts-stream-job}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
