# Submits the job and stays attached: deleting the pod cancels the job, and its successor rewinds.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dts-stream-job
spec:
  replicas: 1
  strategy: {type: Recreate}  # never two jobs at once
  selector:
    matchLabels: {app.kubernetes.io/part-of: dts-stream, app.kubernetes.io/component: job}
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: dts-stream, app.kubernetes.io/component: job}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: job
          image: dts-stream-client
          args:
            - run
            - --model=$(MODEL)
            - --config=/etc/dts-stream/config.toml
            - --bootstrap-servers=$(BOOTSTRAP_SERVERS)
            - --runner=flink
            - --flink_master=dts-stream-rest:8081
            - --parallelism=2
            - --environment_type=EXTERNAL
            - --environment_config=localhost:50000
          envFrom:
            - configMapRef: {name: dts-stream}
            - secretRef: {name: dts-stream-kafka, optional: true}
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {memory: 3Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/dts-stream, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: dts-stream}}
        - {name: models, persistentVolumeClaim: {claimName: dts-stream-models, readOnly: true}}
        - {name: tmp, emptyDir: {}}
