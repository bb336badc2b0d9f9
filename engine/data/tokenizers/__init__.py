"""Loads tokenizers and their chat templates."""
