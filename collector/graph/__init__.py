"""Tools that act on measured costs."""
