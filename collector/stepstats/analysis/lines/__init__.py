"""The user's own lines, as the daemon's samples show them."""
