"""Provides paths, atomic writes, locks, digests and download progress, for disks and buckets."""
