"""Defines the training loop, the step and the optimizers."""
