"""Holds what the model families share: their protocol, and the weight tables of the common blocks."""
