"""Redis, the system of record. Only this package names its keys and commands; see docs/architecture.md."""
