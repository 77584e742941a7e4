"""The summary of a run: where its time and memory went."""
