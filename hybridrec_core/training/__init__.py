"""Fitting a model: its signals, then its rankers."""
