"""`maxdeck bench`: times a job on the devices that are here, and tunes it."""
