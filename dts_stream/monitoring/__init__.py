"""Prometheus metrics and the live self-audit.

`metrics` records, `export` lets Prometheus read what was recorded, and `audit` scores the model.
"""
