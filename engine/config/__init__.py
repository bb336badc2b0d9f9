"""Declares typed settings under MaxText's key names, and checks them before JAX starts."""
