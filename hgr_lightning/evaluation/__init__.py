"""Metrics, scoring and result types. Nothing here imports torch."""
