"""Diagnoses a host that cannot train."""
