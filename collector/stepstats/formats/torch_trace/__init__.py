"""The Chrome traces that torch.profiler writes, as a Trace. docs/inputs.md says what becomes of each record."""
