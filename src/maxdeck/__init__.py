"""maxdeck trains language models with JAX on TPUs, GPUs and CPUs."""

__version__ = "0.1.0"
