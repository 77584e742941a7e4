"""`python -m stepstats.doctor.child NAME FOLDER SECONDS` runs one probe or check, and writes its outcome there."""

import faulthandler
import json
import math
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from stepstats.doctor.catalog import CHECKS
from stepstats.doctor.checking import Failed, Skipped
from stepstats.doctor.processes import SHOW_STACKS
from stepstats.doctor.survey import PROBES

OUTCOME_FILE = "outcome.json"

_ORPHAN_SECONDS = 10


def _outcome(name: str, folder: Path) -> dict[str, Any]:
    try:
        if name in PROBES:
            return {"status": "passed", "facts": PROBES[name]()}
        CHECKS[name].function(folder)
    except Skipped as reason:
        return {"status": "skipped", "reason": str(reason)}
    except Failed as reason:
        return {"status": "failed", "reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
    return {"status": "passed"}


def main() -> None:
    name, folder, seconds = sys.argv[1:]
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    signal.alarm(math.ceil(float(seconds)) + _ORPHAN_SECONDS)  # Ends us even if the parent has been killed.
    outcome = _outcome(name, Path(folder))
    Path(folder, OUTCOME_FILE).write_text(json.dumps(outcome))


if __name__ == "__main__":
    main()
