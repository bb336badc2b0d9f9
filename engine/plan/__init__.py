"""Estimates and checks a job's memory, speed and sharding without JAX."""
