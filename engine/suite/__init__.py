"""Implements `maxdeck suite`, which runs a matrix of jobs, each in its own process, and reports which passed."""
