"""Terminal displays. They draw plain data and never touch the chips."""
