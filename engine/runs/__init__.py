"""Manages the run folder and its event log, which is the only link between a job and its monitors."""
