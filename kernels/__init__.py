"""Pure functions on one shard's arrays: a reference, and a fast path for each platform."""
