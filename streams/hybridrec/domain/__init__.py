"""The domain model: input events, source mappings, the catalogue, and request and response types."""
