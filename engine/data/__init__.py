"""Turns data files into packed batches on the devices."""
