"""Converts and compares stored models."""
