"""Defines the vision and audio towers, and the preprocessing of their inputs."""
