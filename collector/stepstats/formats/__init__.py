"""File formats: readers that produce a Trace, and writers that take one."""
