"""Reading of the data files that commands take, and CSV output."""
