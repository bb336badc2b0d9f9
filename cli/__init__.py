"""The command line: parse, ask, print. Heavy imports stay inside the commands."""
