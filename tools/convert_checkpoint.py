"""`moerl convert` as a script: python tools/convert_checkpoint.py SOURCE DEST"""

import typer

from moerl.cli.convert import convert
from moerl.runtime.reporting import user_facing

if __name__ == "__main__":
    with user_facing():
        typer.run(convert)
