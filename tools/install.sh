#!/usr/bin/env bash
# Builds .venv from the pinned requirements. With --lock, recompiles the pins instead.
set -euo pipefail
cd "$(dirname "$0")/.."

find_uv() {
  command -v uv && return
  if [ ! -x .tools/bin/uv ]; then
    if python3 -m pip --version >/dev/null 2>&1; then
      PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --target .tools uv >&2
    else
      curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL="$PWD/.tools/bin" sh >&2
    fi
  fi
  echo "$PWD/.tools/bin/uv"
}

# Prefer an interpreter that is already here; given only a version, uv downloads one.
find_python() {
  for candidate in python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
    "$candidate" -c 'import sys; assert sys.version_info[:2] == (3, 12); print(sys.executable)' 2>/dev/null && return
  done
  echo 3.12
}

uv=$(find_uv)
export UV_SYSTEM_CERTS=1 # uv's bundled certificates fail behind a TLS proxy

compile() {
  "$uv" pip compile pyproject.toml --override requirements/overrides.txt --python "$(find_python)" \
    --python-platform x86_64-manylinux_2_35 --no-annotate --no-header --quiet "$@"
}

if [ "${1:-}" = --lock ]; then
  compile --extra vllm --extra nemo --extra gym --extra bench --extra wandb --group dev \
    --output-file requirements/dev.txt
  # te.txt has only what the Dockerfile's `te` target installs over dev.txt.
  scratch=$(mktemp -d)
  trap 'rm -r "$scratch"' EXIT
  grep -v '^nvidia-cublas==' requirements/dev.txt >"$scratch/kept.txt"
  cp requirements/te.txt "$scratch/all.txt" # uv keeps the pins that its output file has
  compile --extra te --group te-build --constraint "$scratch/kept.txt" --override requirements/te-overrides.txt \
    --output-file "$scratch/all.txt"
  grep -vxFf requirements/dev.txt "$scratch/all.txt" >requirements/te.txt
  exit
fi

[ -x .venv/bin/python ] || "$uv" venv --quiet --python "$(find_python)" .venv
echo "Installing the pinned requirements into .venv (about 9 GB)"
# Where Python may not cache bytecode, every rank would otherwise compile torch and Megatron as it starts.
"$uv" pip install --quiet ${PYTHONDONTWRITEBYTECODE:+--compile-bytecode} --python .venv --no-deps \
  --requirements requirements/dev.txt --editable .
