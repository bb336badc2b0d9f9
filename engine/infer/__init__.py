"""Runs a model for inference: decoding with a KV cache, and scoring."""
