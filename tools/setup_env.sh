#!/usr/bin/env bash
# Make a virtual environment from pinned versions, unless it is there already, and print its Python.
#   core: the converters and parity.py, without torch (.venv-core)
#   dev:  everything, with llm-compressor, the server and the test tools (.venv)
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

case "${1:-}" in
  core) venv=$root/.venv-core ;;
  dev) venv=$root/.venv ;;
  *) echo "usage: $0 core|dev" >&2; exit 2 ;;
esac
pins=$root/requirements/$1.txt

if ! cmp -s "$pins" "$venv/installed.txt"; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: $python is not Python 3.11 or newer. Name one that is: PYTHON=python3.12" >&2
    exit 2
  fi
  echo "Installing requirements/$1.txt into $venv" >&2
  "$python" -m venv "$venv" >&2
  # uv installs torch's several gigabytes in a fraction of pip's time.
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.13.15 >&2
  "$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" --requirements "$pins" >&2
  cp "$pins" "$venv/installed.txt"
fi
echo "$venv/bin/python"
