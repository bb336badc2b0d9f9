"""Chooses the microbatches of a step that skips its empty ones."""

import math


def most_microbatches(rows: int, length: int, devices: int, platform: str) -> int:
    """Returns the most microbatches into which rows of this length divide evenly, and still keep a device busy."""
    rows_per_device = math.ceil(rows / devices)
    fewest_rows = math.ceil((512 if platform == "cpu" else 8192) / length)
    return largest_divisor(rows_per_device, rows_per_device // fewest_rows)


def largest_divisor(number: int, most: int) -> int:
    """Returns the largest divisor of a number that is at most `most`, or else 1."""
    return max((divisor for divisor in range(1, most + 1) if number % divisor == 0), default=1)
