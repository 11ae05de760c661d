"""Parsing columns of ids and times. Data frames and files pass through the same rules."""
