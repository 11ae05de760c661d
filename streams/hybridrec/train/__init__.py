"""Training: fitting a model to the store's data when one is due, and publishing it."""
