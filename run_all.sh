#!/usr/bin/env bash
# From Cloudflare's files to the parity report. This is the outline; clef_fp8/chain/ starts, logs and stops each step.
set -eo pipefail

usage() {
  cat <<'END'
usage: run_all.sh [OPTION...] [-- SERVE-CLEF-OPTION...]

Quantize Clef, ask the original and the copy the same questions, and write a report.
Exit status: 0 PASS, 1 FAIL, 2 the comparison could not be made.

  --demo                rehearse on a miniature with random weights; exit 0 once there is a report
  --dry-run             print the commands and run none
  --out DIR             the report, runs, manifest, logs and versions (runs/SCHEME, or runs/demo)
  --python FILE         runs the converter and parity.py (default: set up from requirements/, or python3)

The copy:
  --src SOURCE          a folder or org/name[@revision] (Cloudflare/clef-flash)
  --dst DIR             where the copy goes (the --out folder's name, plus -weights)
  --scheme SCHEME       fp8 (the recipe, and the default), int8, fp8-block, fp8-channel or fp8-tensor;
                        or a preset: W4A16, W8A16, W8A8, NVFP4A16, MXFP4[A16], MXFP8[A16], FP8_DYNAMIC, FP8_BLOCK
  --group-size N        for W4A16 and W8A16 (128)
  --search-scales       for NVFP4A16: choose each scale by least error
  --calibration FILE    from calibrate-model; for W4A16, W8A16 and NVFP4A16, and needed by the schemes NVFP4 and FP8
  --max-size SIZE       with that: give layers 8 bits or 16 until the weights take this much
  --upgrade-to SCHEME   the 8-bit scheme for those; on an MI210, W8A8
  --ignore PATTERN...   also leave these modules unquantized: whole names, or re:EXPRESSION; repeatable
  --engine ENGINE       stream (the default) or llmcompressor; for --scheme fp8
  --expect WHAT         check the source against org/name@revision or a MANIFEST.json
  --unverified          accept any source folder

The server:
  --runtime RUNTIME     docker (the default) or local
  --port N              on 127.0.0.1 (8080); 0 picks a free one
  --gpu N               which GPU (the first)
  --start-timeout S     seconds a server may take to load (1800)
  --platform PLATFORM   docker: rocm or cuda (as the host's devices suggest, or else rocm)
  --image IMAGE         docker: the vLLM image to add KServe to (vLLM's own v0.22.1 for the platform)
  --device PATH         docker: a device to pass in; repeatable (on rocm, /dev/kfd and /dev/dri)
  --docker-arg ARG      docker: one more argument for `docker run`; repeatable
  --server-python FILE  local: runs the server (default: as --python)

The comparison:
  --max-change P        the largest move of a probability that passes (0.03)
  --min-agreement P     the share of answers that must stay the same (99%)
  --requests FILE       your own requests, one a line; repeatable
  --no-built-in         ask only those
  --text-only           leave out the requests with images
  --image-dir DIR       the cache of the five Commons images (images/ in the --out folder)
  --draw-images         demo: draw those images without trying Commons; implied when CI is set
END
}

main() {
  parse_options "$@"
  fill_defaults
  find_project
  preflight
  download
  quantize
  ask "$scheme" copy "$dst" # first, as its kernels are the likeliest to fail
  ask bf16 source "$model"
  ask bf16-again source "$model"
  report
}

# ---- Steps ----

# Whatever can be known before the download is checked here, the cheapest first.
preflight() {
  say "Preflight"
  if [[ -z $dry_run ]]; then
    [[ -d $state || -z $(ls -A "$out" 2>/dev/null) ]] || die "$out holds files that are not ours. Name another --out."
    mkdir -p "$state" "$out/logs" || die "cannot write to $out. Name another --out."
    exec 9>>"$state/holder"
    chain claim 9 $$ # locks the folder; checks Docker, the devices and the port
  fi
  capture versions-host "${check[@]}" packages "${extras[@]}"
  ((${#limits[@]} == 0)) || capture limits "${parity[@]}" compare "${limits[@]}" --help # it parses them first
  [[ -z $demo ]] || prepare_demo
  capture requests "${check[@]}" requests "$state/bodies" "${selection[@]}" --image-dir "$image_dir"
  capture plan "${converter[@]}" "${recipe[@]}" --dst "$dst" --resume --dry-run --json "$state/plan.json"
  step source "${check[@]}" plan "$state/plan.json" "$src" "$dst"
  chain prepare-server
  step card "${check[@]}" card "$state/plan.json" "$state/server" "$scheme"
}

prepare_demo() {
  if [[ -n $draw_images$CI ]] ||
    ! chain attempt --seconds 20 commons "${parity[@]}" prepare "${selection[@]}" --image-dir "$image_dir"; then
    image_dir=$out/drawn-images # not the cache, where a later run would take them for the real ones
    say "Drawing images in place of those on Commons"
    step draw-images "$python" "$code/tools/draw_images.py" "$image_dir"
  fi
  chain once --input "$code/tools/make_miniature.py" --input "$code/tools/make_standin.py" --input "$code/parity.py" \
    miniature "$src" "$python" "$code/tools/make_miniature.py" "$src"
}

download() {
  model=$src
  if [[ -z $demo && ! -d $src ]]; then
    say "Downloading $src"
    capture source "${check[@]}" plan "$state/plan.json" "$src" "$dst" # again: the image may have taken the room
    capture download "${converter[@]}" --download-only
    if [[ -n $dry_run ]]; then model=SNAPSHOT; else model=$(<"$state/download"); fi
  fi
  chain check-release "$model" "$state/bodies"
}

# Run the converter with the recipe's options, or check the copy that is there; and write versions.txt.
quantize() { chain quantize "${recipe[@]/#/--recipe=}" "$dst" "${converter[@]}"; }

# ask LABEL source|copy FOLDER: start a server of its own, confirm its weights, ask it everything, and stop it.
# The first prompt of a new length can wait minutes for a GPU's kernels to compile.
ask() { chain ask "$@" "${parity[@]}" run --timeout 600 "${selection[@]}" --image-dir "$image_dir"; }

report() {
  say "Comparing"
  local status=0
  chain attempt compare "${parity[@]}" compare "$out/bf16.json" "$out/$scheme.json" "${limits[@]}" \
    --noise "$out/bf16-again.json" --report "$out/parity-report.md" --json "$out/parity-report.json" || status=$?
  [[ -z $dry_run ]] || return 0
  [[ $status -le 1 && -s $out/parity-report.md ]] || die "the runs could not be compared. See $out/logs/compare.log."
  printf '%s\n' "$out/parity-report.md"
  if [[ -n $demo ]]; then verdict=0; else verdict=$status; fi
  exit "$verdict"
}

# ---- Options ----

parse_options() {
  demo='' dry_run='' out='' python='' src='' dst='' scheme=fp8 engine='' runtime='' image_dir='' draw_images=''
  server_python='' verdict='' extras=() source_check=() ignore=() shaping=() settings=() limits=() selection=()
  while (($#)); do
    case $1 in
      -h | --help) usage && exit ;;
      --) for word in "${@:2}"; do settings+=("--server-arg=$word"); done && break ;;
      --demo) demo=1 ;;
      --dry-run) dry_run=1 && settings+=("$1") ;;
      --draw-images) draw_images=1 ;;
      --unverified) source_check=("$1") ;;
      --search-scales) shaping+=("$1") ;;
      --no-built-in | --text-only) selection+=("$1") ;;
      --ignore) set_option "$1" "$2" && shift && while [[ $2 == [!-]* ]]; do ignore+=("$2") && shift; done ;;
      --*=*) set_option "${1%%=*}" "${1#*=}" ;;
      *) set_option "$1" "$2" && shift ;;
    esac
    shift
  done
  local schemes='fp8(-block|-channel|-tensor)?|int8|W[48]A16|W8A8|NVFP4(A16)?|MXFP[48](A16)?|FP8(_DYNAMIC|_BLOCK)?'
  [[ $scheme =~ ^($schemes)$ ]] || die "--scheme must be one in --help, not $scheme."
  [[ $scheme != fp8 || ${#shaping[@]} == 0 ]] || die "${shaping[0]} does not go with --scheme fp8. See --help."
  [[ $engine =~ ^(stream|llmcompressor)?$ ]] || die "--engine must be stream or llmcompressor, not $engine."
  [[ $scheme == fp8 || $engine != llmcompressor ]] || die "--engine llmcompressor makes FP8 only, as --scheme fp8."
  [[ -z $demo || -z $src ]] || die "--demo makes its own model, so it takes no --src."
  [[ -n $demo || -z $draw_images ]] || die "--draw-images goes with --demo. With no network, use --text-only."
}

set_option() {
  case $1 in
    --out) out=$(absolute "$2") ;;
    --dst) dst=$(absolute "$2") ;;
    --image-dir) image_dir=$(absolute "$2") ;;
    --requests) selection+=(--requests "$(absolute "$2")") ;;
    --src) if [[ -e $2 ]]; then src=$(absolute "$2"); else src=$2; fi ;;
    --expect) source_check=("--expect=$2") ;;
    --ignore) ignore+=("$2") ;;
    --group-size | --max-size | --upgrade-to) shaping+=("$1" "$2") ;;
    --calibration) shaping+=("$1" "$(absolute "$2")") ;;
    --max-change | --min-agreement) limits+=("$1=$2") ;;
    --python) python=$2 ;;
    --server-python) server_python=$2 && settings+=("$1=$2") ;;
    --scheme) scheme=$2 ;;
    --engine) engine=$2 ;;
    --runtime) runtime=$2 ;;
    --port | --gpu | --start-timeout | --platform | --image | --device | --docker-arg) settings+=("$1=$2") ;;
    *) die "unknown option $1. See --help." ;;
  esac
  [[ -n $2 && ($2 != --* || $1 == --docker-arg) ]] || die "$1 needs a value."
}

fill_defaults() {
  code=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
  if [[ -f $code/tools/setup_env.sh && -d $code/clef_fp8 ]]; then clone=$code; else clone=''; fi
  local runs=${clone:-$PWD}/runs
  [[ $engine != llmcompressor ]] || extras+=(llmcompressor)
  if [[ -n $demo ]]; then
    [[ -n $clone ]] || die "--demo makes its model with tools/, so it runs only in a clone of the project."
    if [[ $scheme == fp8 ]]; then : "${out:=$runs/demo}"; else : "${out:=$runs/demo-$scheme}"; fi
    src=$out/miniature source_check=(--unverified) extras+=(torch clef_finetune) runtime=${runtime:-local}
    settings=(--port=0 --prefer-cpu "${settings[@]}")
  fi
  : "${out:=$runs/$scheme}" "${src:=Cloudflare/clef-flash}" "${runtime:=docker}"
  : "${dst:=$out-weights}" "${image_dir:=$out/images}"
  state=$out/.state
  [[ ${#source_check[@]} != 0 || ! -d $src ]] || source_check=(--expect=Cloudflare/clef-flash)
}

absolute() {
  local path=$1
  [[ $path == /* ]] || path=$PWD/$path
  while [[ $path == ?*/ || $path == ?*/. ]]; do path=${path%/*}; done
  printf '%s' "$path"
}

# ---- Calling the project ----

find_project() {
  export PYTHONSAFEPATH=1 # a clef_fp8 or parity.py in the working folder is not ours
  [[ -z $python ]] || command -v "$python" >/dev/null || die "there is no Python at $python."
  if [[ -n $clone ]]; then use_clone; else use_installation; fi
  check=("$python" -m clef_fp8.chain.checks) parity=("$python" "$code/parity.py")
  local script=quantize_fp8.py
  recipe=(--engine "${engine:-stream}")
  [[ $scheme == fp8 ]] || script=convert_weights.py recipe=(--scheme "$scheme" "${shaping[@]}")
  ((${#ignore[@]} == 0)) || recipe+=(--ignore "${ignore[@]}")
  converter=("$python" "$code/$script" "--src=$src" "${source_check[@]}")
}

use_clone() {
  export PYTHONPATH=$clone${PYTHONPATH:+:$PYTHONPATH}
  local setup=("$clone/tools/setup_env.sh" dev)
  [[ ${#extras[@]} != 0 || ($runtime == local && -z $server_python) ]] || setup[1]=core
  if [[ -z $python && -n $dry_run ]]; then
    printf '%q %s\n' "${setup[@]}" && python=$("${setup[0]}" base)
  elif [[ -z $python ]]; then
    python=$("${setup[@]}") || die "the Python environment could not be set up."
  fi
}

use_installation() {
  local install='python3 -m venv .venv-clef && .venv-clef/bin/python'
  [[ -z $python ]] || install=$(printf %q "$python")
  if [[ -x .venv-clef/bin/python ]]; then : "${python:=$PWD/.venv-clef/bin/python}"; else : "${python:=python3}"; fi
  code=$("$python" -c 'import clef_fp8.chain as c, pathlib; print(pathlib.Path(c.__file__).parents[2])' 2>/dev/null) ||
    die "clef-fp8 is not installed for $python. With Python 3.11+, and the project's folder or git+URL for PROJECT:
  $install -m pip install PROJECT"
}

# In the background, as bash acts on a signal during `wait`, and not during a command.
chain() {
  "$python" -m clef_fp8.chain "--out=$out" "--runtime=$runtime" "${settings[@]}" "$@" &
  wait $!
}

step() { chain run "$@"; }              # step NAME COMMAND...: its output goes to standard error and logs/NAME.log
capture() { chain run --capture "$@"; } # the same, but its standard output goes to $state/NAME
say() { printf '== %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2 && exit 2; }

finish() {
  local status=$?
  trap '' HUP INT TERM
  for pid in $(jobs -pr); do kill "$pid" 2>/dev/null || true; done
  wait
  ((status <= 128)) || echo "Stopped. Run the same command again to carry on." >&2 || true
  [[ $status != 1 || -n $verdict ]] || status=2 # only a verdict may end the run with 1
  exit "$status"
}

trap finish EXIT
trap 'exit 129' HUP && trap 'exit 130' INT && trap 'exit 143' TERM
main "$@"
