"""Shuffles, packs and prefetches batches, in an order that does not depend on the hardware."""
