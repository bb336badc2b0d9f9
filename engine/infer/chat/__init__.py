"""Handles tools, reasoning and structured output, in the syntax of a model's chat template."""
