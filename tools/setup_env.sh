#!/usr/bin/env bash
# Make a virtual environment from pinned versions, unless it is there already, and print its Python.
#   core: the converters and parity.py, without torch (.venv-core)
#   dev:  everything, with llm-compressor, the server and the test tools (.venv)
#   vllm, vllm-mi210: the newest vLLM and transformers, and the MI210 host's (.venv-vllm, .venv-vllm-mi210)
#   base: install nothing, and print the Python that core would be built on
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

die() { printf 'error: %s\n' "$*" >&2 && exit 2; }

# A GPU host's python3 is often 3.10, with a newer one beside it.
find_python() {
  local candidates=(python3 python3.13 python3.12 python3.11) candidate
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c "import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, $newest))" 2>/dev/null; then
      echo "$candidate" && return
    fi
  done
  die "found no Python $wanted as ${candidates[*]}. Install one, and name it: PYTHON=/path/to/python3.12"
}

newest=99 wanted='3.11 or newer'
case "${1:-}" in
  core) venv=$root/.venv-core ;;
  dev) venv=$root/.venv newest=13 wanted='3.11 to 3.13 (which KServe needs)' ;;
  vllm | vllm-mi210) venv=$root/.venv-$1 newest=13 wanted='3.11 to 3.13' ;;
  base) find_python && exit ;;
  *) echo "usage: $0 core|dev|vllm|vllm-mi210|base" >&2; exit 2 ;;
esac
pins=$root/requirements/$1.txt

if ! cmp -s "$pins" "$venv/installed.txt"; then
  python=$(find_python)
  echo "Installing requirements/$1.txt into $venv" >&2
  "$python" -m venv "$venv" >&2 || die "$python could not make $venv. On Debian and Ubuntu, install its -venv package."
  # uv installs torch's several gigabytes in a fraction of pip's time. Python compiles only what it comes to import.
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.13.15 >&2
  "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --requirements "$pins" >&2
  cp "$pins" "$venv/installed.txt"
fi
echo "$venv/bin/python"
