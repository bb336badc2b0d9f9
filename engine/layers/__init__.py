"""The blocks that model families are composed from."""
