"""The one data model: every reader produces a Trace, and every analysis takes one."""
