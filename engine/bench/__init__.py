"""Implements `maxdeck bench`, which times, tunes and checks a job on this host's devices."""
