"""Reads images, video and audio for multimodal and video models."""
