"""Using a model: decoding with a cache, and scoring."""
