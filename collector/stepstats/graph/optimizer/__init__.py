"""Runs passes over a graph, and learns from measurements which of them to drop."""
