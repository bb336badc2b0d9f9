"""Holds pure functions on one shard's arrays. Each operation has a plain reference and a fast path per platform."""
