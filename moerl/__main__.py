"""`python -m moerl`: the `moerl` command, with a plain message if this interpreter cannot run it."""

import sys

try:
    from moerl.cli import main
except (ModuleNotFoundError, SyntaxError) as error:
    sys.exit(f"moerl cannot run in {sys.executable} ({error}). Run `make install`, then use .venv/bin/python.")

main()
