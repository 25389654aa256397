"""`moerl convert` as a script: python tools/convert_checkpoint.py SOURCE DEST"""

import typer

from moerl.cli.common import user_facing
from moerl.cli.convert import convert

if __name__ == "__main__":
    with user_facing():
        typer.run(convert)
