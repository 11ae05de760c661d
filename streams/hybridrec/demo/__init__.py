"""The `demo` command: a simulated shop, and a walkthrough of its recommendations."""
