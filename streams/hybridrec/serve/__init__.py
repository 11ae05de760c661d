"""Serving: responses computed from the current model and the store, for HTTP and for the publisher."""
