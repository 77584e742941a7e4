"""`stepstats doctor`: what this machine has, and live checks against known answers.

Whatever touches a driver or a framework runs in a child process, so that a crash or a hang there is only a result.
"""
