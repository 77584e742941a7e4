"""Totals over many steps. They can be merged, so a run of any size is added up one piece at a time."""
