"""Offline evaluation of the models and of the papers' baselines on a shop's own data."""
