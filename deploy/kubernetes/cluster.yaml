# A Flink session cluster. Each TaskManager has a sidecar of Python workers.
apiVersion: flink.apache.org/v1beta1
kind: FlinkDeployment
metadata:
  name: dts-stream
spec:
  image: flink:1.20-java17
  flinkVersion: v1_20
  # In this mode the operator makes the pods, so they need no access to the Kubernetes API.
  mode: standalone
  serviceAccount: default
  flinkConfiguration:
    taskmanager.numberOfTaskSlots: "1"
    taskmanager.memory.managed.fraction: "0.1"
    execution.checkpointing.dir: file:///state/checkpoints
    execution.checkpointing.savepoint-dir: file:///state/savepoints
    web.submit.enable: "false"
    # The operator replaces the image's config, and with it what Java 17 needs.
    env.java.opts.all: >-
      --add-opens=java.base/java.lang=ALL-UNNAMED --add-opens=java.base/java.nio=ALL-UNNAMED
      --add-opens=java.base/java.util=ALL-UNNAMED
  podTemplate:
    metadata:
      labels: {app.kubernetes.io/part-of: dts-stream}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 9999  # `flink` in Flink's image
        fsGroup: 9999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flink-main-container
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: state, mountPath: /state}]
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: dts-stream-state}}
  jobManager:
    resource: {cpu: 1, memory: 2g}
  taskManager:
    replicas: 2  # as many as --parallelism in job.yaml
    resource: {cpu: 1, memory: 4g}
    # The operator merges lists by position, so each starts with the entries of the template above.
    podTemplate:
      metadata:
        labels: {app.kubernetes.io/component: worker}
      spec:
        containers:
          - name: flink-main-container
          - name: workers
            image: dts-stream-worker
            args: [--worker_pool]
            ports: [{name: metrics, containerPort: 9464}]
            envFrom: [{secretRef: {name: dts-stream-kafka, optional: true}}]
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {memory: 8Gi}
            securityContext:
              runAsUser: 10001
              readOnlyRootFilesystem: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
              - {name: tmp, mountPath: /tmp}
        volumes:
          - {name: state, persistentVolumeClaim: {claimName: dts-stream-state}}
          - {name: models, persistentVolumeClaim: {claimName: dts-stream-models, readOnly: true}}
          - {name: tmp, emptyDir: {}}
