"""Defines the attention layers, and dispatches each call to a kernel."""
