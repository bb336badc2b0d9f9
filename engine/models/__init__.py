"""One file a family. `registry` finds them."""
