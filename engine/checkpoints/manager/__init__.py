"""Saves a running job's checkpoints, and deletes old ones by the retention policy."""
