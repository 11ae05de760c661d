"""The entry point of `python -m hybridrec`."""

from hybridrec.cli import main

main()
