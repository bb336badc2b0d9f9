"""Maps tensors and config keys between external formats and maxdeck's parameters, in both directions."""
