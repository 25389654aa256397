"""What nemo-run starts: `python -m moerl.cli.nemo_task STATUS_FILE COMMAND...`. Its executors lose the exit status."""

import sys
from pathlib import Path

from moerl.cli import main

if __name__ == "__main__":
    status = Path(sys.argv.pop(1))
    status.unlink(missing_ok=True)  # a requeued job's last one
    try:
        main()
    except SystemExit as ending:
        status.write_text(str(ending.code))
        raise
