"""What a Trace means: costs, and where the time went."""
