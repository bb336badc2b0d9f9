"""Defines the layers that model families are composed from."""
