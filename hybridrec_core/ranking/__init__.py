"""Rankers, the fitted model, the recommendation pipeline, and other queries on a model."""
