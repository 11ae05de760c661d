"""Observability: the deployment monitor, metrics, status, dashboard reports and configuration checks."""
