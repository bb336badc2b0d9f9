"""Implements reinforcement learning's prompts, rewards and rollouts. `jobs/kinds/rl.py` assembles them into a job."""
