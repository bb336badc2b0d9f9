"""The run folder and its event log: the only link between a job and its watchers."""
