"""The client of Redis in any topology. Only this package imports redis-py, and it names no key."""
