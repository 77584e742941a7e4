"""The SQLite export of Nsight Systems."""
