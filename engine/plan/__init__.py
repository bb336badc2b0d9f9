"""What can be known about a model and a host without JAX."""
