"""Gathers the wheels that the GPU suite needs on an offline machine that has only torch and transformers.

    python3 tools/offline_wheels.py [FOLDER]

They are the pinned versions, for Python 3.12 on x86-64 Linux. Any Python with pip can gather them.
"""

import argparse
import subprocess
import sys
import tempfile
from importlib import util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

WHEELS = (
    "megatron-core",
    "docstring-parser",
    "einops",
    "fla-core",
    "msgspec",
    "pybase64",
    "nvidia-ml-py",
    "psutil",
    "scipy",
    "webencodings",
    "pydantic",
    "pydantic-core",
    "annotated-types",
    "typing-extensions",
    "typing-inspection",
    "aiohttp",
    "aiohappyeyeballs",
    "aiosignal",
    "attrs",
    "frozenlist",
    "multidict",
    "propcache",
    "yarl",
    "math-verify",
    "latex2sympy2-extended",
    "antlr4-python3-runtime",
    "sortedcontainers",
    "tensorboard",
    "absl-py",
    "pillow",
    "protobuf",
    "pytest",
    "pytest-timeout",
    "iniconfig",
    "pluggy",
)
# The suite reads no Parquet file, hub dataset or verl script, and serves no TensorBoard. These would double the size.
LEFT_OUT = ("datasets", "pyarrow", "omegaconf", "grpcio", "markdown", "tensorboard-data-server", "werkzeug")
# pip takes each tag literally. The newest glibc is the one that the pins are compiled for.
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)))


def pinned() -> list[str]:
    """The requirement of each wheel, as requirements/dev.txt pins it."""
    pins = {line.partition("==")[0]: line for line in (ROOT / "requirements/dev.txt").read_text().splitlines()}
    return [pins[name] for name in WHEELS]


def gather(folder: Path) -> None:
    """Download the wheels into `folder`, in place of earlier versions. If pip fails, the folder is left as it was."""
    target = ["--python-version=3.12", "--implementation=cp", *(f"--platform={tag}" for tag in _PLATFORMS)]
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={fresh}", *target, *pinned()]
        if subprocess.run([sys.executable, "-m", "pip", *download]).returncode:
            sys.exit("pip could not download them all. The folder is as it was.")
        for wheel in Path(fresh).iterdir():
            for earlier in folder.glob(f"{wheel.name.partition('-')[0]}-*.whl"):  # pip refuses two versions of one
                earlier.unlink()
            wheel.rename(folder / wheel.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("wheels"), help="default: wheels")
    folder = parser.parse_args().folder
    if util.find_spec("pip") is None:
        parser.error(f"{sys.executable} has no pip. Run this with a Python that has.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {folder}: {error.strerror}.")
    gather(folder)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(
        f"{folder} has {len(sizes)} wheels, of {sum(sizes) / 2**20:.1f} MiB. On the offline machine, run:\n"
        f"  python -m pip install --no-index --no-deps --target /tmp/moerl-site {folder}/*.whl\n"
        "  PYTHONPATH=/tmp/moerl-site python tools/gpu_suite.py"
    )


if __name__ == "__main__":
    main()
