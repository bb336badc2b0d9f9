"""The dashboard's tabs, one a file."""
