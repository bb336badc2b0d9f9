"""Defines the mixture-of-experts layer and its router."""
