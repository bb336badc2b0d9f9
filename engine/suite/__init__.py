"""`maxdeck suite`: a matrix of jobs, each in its own process, and the page that says which passed."""
