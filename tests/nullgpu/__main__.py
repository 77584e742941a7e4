import os
import sys

from tests.nullgpu import environment

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.nullgpu COMMAND...")
os.execvpe(sys.argv[1], sys.argv[1:], environment())
