"""Memory by node: estimates from cheap gauges in every step, and the blocks themselves in `ops` steps."""
