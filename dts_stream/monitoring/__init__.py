"""Prometheus metrics and the live self-audit."""
