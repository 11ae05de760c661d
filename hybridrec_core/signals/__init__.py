"""Signals: the retrievers and feature extractors of a model. `registry` lists them."""
