"""Typed settings under MaxText's key names, checked before JAX starts."""
