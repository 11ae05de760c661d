"""Infrastructure that all agents share: Kafka clients, logging, scheduling and task supervision."""
