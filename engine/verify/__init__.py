"""Compares a model family with transformers, by a conformance suite and layer by layer with a diagnosis."""
