"""Java servers on this machine: Kafka and Flink, started from their Maven artifacts."""
