"""A model behind OpenAI's HTTP API."""
