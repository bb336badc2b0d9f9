"""The devices, their mesh, and the rules that map logical axes onto it."""
