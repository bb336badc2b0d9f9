"""A reader for each stored format, and the writer of our own."""
