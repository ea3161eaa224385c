# Kafka, Flink, PostgreSQL, Prometheus and Grafana on one machine, with a file as the input.
#   DTS_DATA=/abs/history.csv GRAFANA_PASSWORD=... \
#     docker compose -f deploy/compose.yaml up --build
name: dts-stream

x-dts: &dts
  build: {context: ..}
  init: true
  read_only: true
  tmpfs: ["/tmp:exec"]  # the JVM unpacks native libraries there
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-flink: &flink
  image: flink:1.20-java17
  user: flink
  restart: unless-stopped
  # A new volume takes the mode of the folder that it covers, and any user may write to this one.
  volumes: ["checkpoints:/var/tmp"]
  environment:
    FLINK_PROPERTIES: |
      jobmanager.rpc.address: jobmanager
      taskmanager.numberOfTaskSlots: 2
      taskmanager.memory.process.size: 2g
      taskmanager.memory.managed.fraction: 0.1
      execution.checkpointing.dir: file:///var/tmp/checkpoints
      execution.checkpointing.savepoint-dir: file:///var/tmp/savepoints
      web.submit.enable: false

x-database-password: &database-password ${DATABASE_PASSWORD:-${GRAFANA_PASSWORD}}

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_NUM_PARTITIONS: 4
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    healthcheck:
      # Passes once the broker answers and the input topic exists.
      test: >-
        /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
        --create --if-not-exists --topic sensor-readings
      timeout: 30s
      start_period: 2m

  jobmanager:
    <<: *flink
    command: jobmanager
    ports: ["127.0.0.1:8081:8081"]

  taskmanager:
    <<: *flink
    command: taskmanager
    depends_on: [jobmanager]

  # Beam's Python workers, which their TaskManager reaches on localhost.
  workers:
    <<: *dts
    restart: unless-stopped
    command: --worker_pool
    network_mode: service:taskmanager

  # Submits the job and stays attached: stopping it cancels the job.
  job:
    <<: *dts
    build: {context: .., target: flink-client}
    restart: unless-stopped
    stop_grace_period: 1m
    command: >-
      run --config /etc/dts-stream/config.toml --bootstrap-servers kafka:19092
      --live-topic live-series
      --runner flink --flink_master=jobmanager:8081 --parallelism=2
      --environment_type=EXTERNAL --environment_config=localhost:50000
    volumes: ["./compose.toml:/etc/dts-stream/config.toml:ro"]
    depends_on:
      kafka: {condition: service_healthy}
      workers: {condition: service_started}

  replayer:
    <<: *dts
    command: >-
      replay /data/history.${DTS_DATA_FORMAT:-csv} --bootstrap-servers kafka:19092
      ${DTS_REPLAY_OPTIONS:---gaps 0.1 --copies 20 --live 1}
    volumes:
      - type: bind
        source: ${DTS_DATA:?set DTS_DATA to the absolute path of a file to replay}
        target: /data/history.${DTS_DATA_FORMAT:-csv}
        read_only: true
        bind: {create_host_path: false}
    depends_on:
      kafka: {condition: service_healthy}

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: *database-password
    volumes: ["postgres:/var/lib/postgresql/data", "postgres-socket:/var/run/postgresql"]
    healthcheck:
      # By TCP, which the server does not open while it first sets itself up.
      test: pg_isready --host 127.0.0.1
      interval: 5s
      start_period: 1m

  # At each start, so that the passwords may change. The superuser keeps none, and so has no way
  # in but the socket.
  postgres-setup:
    image: postgres:15
    user: postgres
    network_mode: none
    command: [psql, --file=/etc/connect/setup.sql, --command=ALTER ROLE postgres PASSWORD NULL]
    environment:
      DTS_DATABASE_PASSWORD: *database-password
      DTS_READER_PASSWORD: *database-password
    volumes: ["./connect:/etc/connect:ro", "postgres-socket:/var/run/postgresql"]
    depends_on:
      postgres: {condition: service_healthy}

  connect:
    image: quay.io/debezium/connect:3.4.0.Final
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    entrypoint: /kafka/bin/connect-standalone.sh
    command: >-
      /etc/connect/worker.properties /etc/connect/series.properties /etc/connect/latest.properties
    environment:
      DTS_KAFKA: kafka:19092
      DTS_DATABASE_URL: jdbc:postgresql://postgres/postgres
      DTS_DATABASE_PASSWORD: *database-password
      KAFKA_HEAP_OPTS: -Xmx768m
    volumes: ["./connect:/etc/connect:ro"]
    healthcheck:
      # A sink's task fails for good when it loses the database, so this also starts it again.
      test:
        - CMD
        - curl
        - --fail
        - -XPOST
        - http://127.0.0.1:8083/connectors/dts-{series,latest}/restart?includeTasks=true&onlyFailed=true
      interval: 15s
      start_period: 2m
    depends_on:
      kafka: {condition: service_healthy}
      postgres-setup: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: --config.file=/etc/prometheus/prometheus.yaml --storage.tsdb.path=/prometheus
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/dashboard.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      DTS_READER_PASSWORD: *database-password
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/dashboard.json:ro
      - ./grafana/series.json:/etc/grafana/dashboards/series.json:ro

volumes: {kafka: {}, checkpoints: {}, prometheus: {}, postgres: {}, postgres-socket: {}}
