"""A family against transformers: the conformance suite, and the comparison layer by layer with its diagnosis."""
