"""Pure functions from plain data to Rich text. The dashboard and `monitor --once` share them."""
