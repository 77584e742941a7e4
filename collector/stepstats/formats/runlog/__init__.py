"""The run log. docs/run-log.md specifies it."""
