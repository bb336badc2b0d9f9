"""The parts of a video diffusion pipeline. They are no language models, so the registry does not list them."""
