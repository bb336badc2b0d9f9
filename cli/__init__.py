"""Defines the command line, which parses, asks and prints. Heavy imports stay inside the commands."""
