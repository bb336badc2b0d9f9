"""Draws the terminal displays. They show plain data and never open an accelerator."""
