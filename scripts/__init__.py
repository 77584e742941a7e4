"""Development tools. Run them from the repository root with `python -m scripts.NAME`."""

import os
import sys
from pathlib import Path

# They use the checkout's own source, so they run with nothing installed. So do the processes that they start.
_SOURCE_ROOT = str(Path(__file__).resolve().parent.parent / "collector")
if _SOURCE_ROOT not in sys.path:
    sys.path.insert(0, _SOURCE_ROOT)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_SOURCE_ROOT, os.environ.get("PYTHONPATH"))))
