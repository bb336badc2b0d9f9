"""Starts one job on several processes or hosts, through the tools that users already have."""
