"""Whole jobs, assembled from the other rooms."""
