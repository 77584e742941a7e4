"""The page of a run, which the daemon serves and `stepstats report` saves. Its script and style are in `static/`."""
