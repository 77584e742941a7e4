"""`stepstats run` puts this folder first on PYTHONPATH, so each Python that the script starts runs this too."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        if os.environ.get("STEPSTATS_PREFIX") == sys.prefix:  # Another installation may lack what we need.
            if importlib.util.find_spec("stepstats") is None:  # We were run from a checkout.
                sys.path.append(here.rsplit(os.sep, 3)[0])
            from stepstats.integrations.script import start

            start()
    except Exception as error:
        print(f"stepstats: this process is not recorded: {error!r}", file=sys.stderr)

    # We have taken the name from the one that the installation may have.
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start()
