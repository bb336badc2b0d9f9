"""From files to packed batches on the devices."""
