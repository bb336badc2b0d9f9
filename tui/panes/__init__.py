"""The dashboard's tabs."""
