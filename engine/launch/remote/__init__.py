"""Starts a job on other machines, with one file for each launcher, and follows and stops it."""
