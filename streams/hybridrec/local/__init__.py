"""Real Apache Kafka and Redis on loopback, without Docker or root."""
