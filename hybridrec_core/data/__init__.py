"""Datasets, interaction histories, item content, and holdout splits."""
