"""Runs the command line, for `python -m maxdeck`."""

from maxdeck.cli.main import main

main()
