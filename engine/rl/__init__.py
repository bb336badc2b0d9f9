"""Reinforcement learning: rewards, and the source that samples its own batches."""
