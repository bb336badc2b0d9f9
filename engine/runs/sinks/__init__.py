"""Copies the event log to other tools. Each sink is called with every event, off the training loop."""
