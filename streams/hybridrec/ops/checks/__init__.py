"""`hybridrec check`: verifies Redis, Kafka and the sources against the settings. It ingests nothing."""
