"""Kafka clients, the steps that every runtime shares, and the embedded worker."""
