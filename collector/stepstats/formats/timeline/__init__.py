"""Timelines: one layout of a Trace on tracks, and a writer for each of Perfetto's and Chrome's formats."""
