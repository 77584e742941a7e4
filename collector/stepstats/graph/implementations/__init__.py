"""Chooses among equivalent functions: in a GraphDef's library, or in Python."""
