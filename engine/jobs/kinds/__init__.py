"""Holds one file for each job kind. `config/job_kind.py` has their protocol, and finds them."""
