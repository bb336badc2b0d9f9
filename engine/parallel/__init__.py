"""Opens the devices, arranges them in a mesh, and implements each kind of parallelism on it."""
