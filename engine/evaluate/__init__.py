"""Evaluates a model by its perplexity on a file, and on the tasks of lm-evaluation-harness."""
