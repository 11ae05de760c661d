"""Ingest: reading events from Kafka, and writing them to the store exactly once."""
