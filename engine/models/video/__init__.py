"""Defines the parts of a video diffusion pipeline. They are not language models, so the registry omits them."""
