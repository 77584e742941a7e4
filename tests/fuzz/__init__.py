"""Mangles sound inputs and gives them to the commands: `python -m tests.fuzz CASES [TARGET[:FIRST_SEED]...]`."""
