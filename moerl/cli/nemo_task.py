"""The entry point that nemo-run starts: `python -m moerl.cli.nemo_task STATUS_FILE COMMAND...`.

It runs the command and writes its exit status to the file, because nemo-run's executors lose it.
"""

import sys
from pathlib import Path

from moerl.cli import main

if __name__ == "__main__":
    status = Path(sys.argv.pop(1))
    status.unlink(missing_ok=True)  # a requeued job has left one
    try:
        main()
    except SystemExit as system_exit:
        status.write_text(str(system_exit.code))
        raise
