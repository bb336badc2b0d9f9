"""Scores for a model: perplexity on a file, and the tasks of lm-evaluation-harness."""
