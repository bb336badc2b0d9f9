"""Mirrors of the event log for other tools. Each is called with every event, off the training loop."""
