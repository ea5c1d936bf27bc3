#!/usr/bin/env bash
# From Cloudflare's files to the parity report: check, download, quantize, serve and ask BF16 twice, then the copy.
set -eo pipefail

usage() {
  cat <<'END'
usage: run_all.sh [OPTION...] [-- SERVE-CLEF-OPTION...]

Quantize Clef, ask the original and the copy the same questions, and write a report.
Exit status: 0 PASS, 1 FAIL, 2 the comparison could not be made.

  --demo                rehearse on a miniature with random weights; exit 0 once there is a report
  --dry-run             print the commands and run none
  --out DIR             the report, runs, manifest, logs and versions (runs/SCHEME, or runs/demo)
  --python FILE         runs the converter and parity.py (default: set up from requirements/)

The copy:
  --src SOURCE          a folder or org/name[@revision] (Cloudflare/clef-flash)
  --dst DIR             where the copy goes (the --out folder's name, plus -weights)
  --scheme fp8|int8     block FP8 (the default), or INT8 W8A8
  --engine ENGINE       stream (the default) or llmcompressor; FP8 only
  --expect WHAT         hold the source against org/name@revision or a MANIFEST.json
  --unverified          accept any source folder

The server:
  --runtime RUNTIME     docker (the default) or local
  --port N              on 127.0.0.1 (8080); 0 picks a free one
  --gpu N               which GPU (the first)
  --start-timeout S     seconds a server may take to load (1800)
  --image IMAGE         docker: the vLLM image to add KServe to (vllm/vllm-openai-rocm:v0.22.1)
  --device PATH         docker: a device to pass in; repeatable (/dev/kfd and /dev/dri)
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

root=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
readonly root
readonly MODEL_NAME=clef-flash
readonly PROXY_VARIABLES=(HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy)
readonly SERVER_FILES=("$root/serve_clef.py" "$root"/clef_fp8/serve/*.py)
readonly STOP_SECONDS=30

main() {
  parse_options "$@"
  trap clean_up EXIT
  trap 'exit 129' HUP
  trap 'exit 130' INT
  trap 'exit 143' TERM

  preflight
  prepare_runtime
  download
  quantize
  ask bf16 source "$model"
  ask bf16-again source "$model"
  ask "$scheme" copy "$dst"
  report
}

# ---- Options ----

parse_options() {
  demo='' dry_run='' out='' python='' src='' dst='' scheme=fp8 engine='' runtime='' port='' gpu='' start_timeout=1800
  base_image=vllm/vllm-openai-rocm:v0.22.1 server_python='' image_dir='' draw_images=''
  source_check=() devices=() docker_args=() server_args=() limits=() selection=() request_files=()
  while (($#)); do
    case $1 in
      -h | --help) usage && exit ;;
      --) server_args=("${@:2}") && break ;;
      --demo) demo=1 ;;
      --dry-run) dry_run=1 ;;
      --draw-images) draw_images=1 ;;
      --unverified) source_check=(--unverified) ;;
      --no-built-in | --text-only) selection+=("$1") ;;
      --*=*) set_option "${1%%=*}" "${1#*=}" ;;
      *) set_option "$1" "$2" && shift ;;
    esac
    shift
  done
  check_options
  fill_defaults
}

set_option() {
  case $1 in
    --out) out=$(absolute "$2") ;;
    --dst) dst=$(absolute "$2") ;;
    --image-dir) image_dir=$(absolute "$2") ;;
    --requests) request_files+=("$(absolute "$2")") && selection+=(--requests "$(absolute "$2")") ;;
    --src) if [[ -e $2 ]]; then src=$(absolute "$2"); else src=$2; fi ;;
    --expect) source_check=("--expect=$2") ;;
    --max-change | --min-agreement) limits+=("$1=$2") ;;
    --python) python=$2 ;;
    --server-python) server_python=$2 ;;
    --scheme) scheme=$2 ;;
    --engine) engine=$2 ;;
    --runtime) runtime=$2 ;;
    --port) port=$2 ;;
    --gpu) gpu=$2 ;;
    --start-timeout) start_timeout=$2 ;;
    --image) base_image=$2 ;;
    --device) devices+=("$2") ;;
    --docker-arg) docker_args+=("$2") ;;
    *) die "unknown option $1. See --help." ;;
  esac
  [[ -n $2 && ($2 != --* || $1 == --docker-arg) ]] || die "$1 needs a value."
}

check_options() {
  local number='^(0|[1-9][0-9]{0,8})$'
  [[ $scheme =~ ^(fp8|int8)$ ]] || die "--scheme must be fp8 or int8, not $scheme."
  [[ $engine =~ ^(stream|llmcompressor)?$ ]] || die "--engine must be stream or llmcompressor, not $engine."
  [[ $runtime =~ ^(docker|local)?$ ]] || die "--runtime must be docker or local, not $runtime."
  [[ ${port:-0} =~ $number && ${port:-0} -le 65535 ]] || die "--port must be from 0 to 65535, not $port."
  [[ ${gpu:-0} =~ $number ]] || die "--gpu must be a GPU's number, not $gpu."
  [[ $start_timeout =~ $number ]] || die "--start-timeout must be whole seconds, not $start_timeout."
  [[ $scheme == fp8 || $engine != llmcompressor ]] || die "--engine llmcompressor makes FP8 only."
  [[ -z $demo || -z $src ]] || die "--demo makes its own model, so it takes no --src."
  [[ -n $demo || -z $draw_images ]] || die "--draw-images goes with --demo. With no network, use --text-only."
}

fill_defaults() {
  if [[ -n $demo ]]; then
    if [[ $scheme == fp8 ]]; then : "${out:=$root/runs/demo}"; else : "${out:=$root/runs/demo-$scheme}"; fi
    : "${runtime:=local}" "${port:=0}"
    src=$out/miniature source_check=(--unverified)
    [[ $runtime == docker ]] || server_args=(--device cpu "${server_args[@]}")
  fi
  : "${out:=$root/runs/$scheme}" "${src:=Cloudflare/clef-flash}" "${runtime:=docker}" "${port:=8080}"
  : "${dst:=$out-weights}" "${image_dir:=$out/images}"
  ((${#devices[@]})) || devices=(/dev/kfd /dev/dri)
  state=$out/.state

  if [[ $scheme == fp8 ]]; then
    converter=("$root/quantize_fp8.py" --engine "${engine:-stream}")
  else
    converter=("$root/convert_weights.py" --scheme "$scheme")
    # Unlike quantize_fp8.py, this one takes any folder unless it is told what to expect.
    [[ ${#source_check[@]} != 0 || ! -d $src ]] || source_check=(--expect Cloudflare/clef-flash)
  fi
  converter+=("--src=$src" "${source_check[@]}")
}

absolute() {
  local path=$1
  [[ $path == /* ]] || path=$PWD/$path
  while [[ $path == ?*/ || $path == ?*/. ]]; do path=${path%/*}; done
  printf '%s' "$path"
}

# ---- Steps ----

preflight() {
  say "Preflight"
  [[ $runtime == local || -n $dry_run ]] || check_docker
  choose_python
  claim_folder
  local needed=(numba safetensors xxhash requests matplotlib)
  [[ $engine != llmcompressor ]] || needed+=(llmcompressor)
  [[ -z $demo ]] || needed+=(torch clef_finetune)
  capture versions-host "$python" "$root/tools/print_versions.py" "${needed[@]}"
  capture port "${checks[@]}" port "$port"
  [[ -n $dry_run ]] || port=$(<"$state/port")
  # argparse checks the limits before it reaches --help.
  capture limits "$python" "$root/parity.py" compare "${limits[@]}" --help
  prepare_requests
  [[ -z $demo ]] || make_miniature
  step disk "${checks[@]}" disk "$src" "$dst"
  capture plan "$python" "${converter[@]}" --dst "$dst" --resume --dry-run
}

check_docker() {
  command -v docker >/dev/null || die "docker is not installed. Install it, or use --runtime local."
  local complaint device
  complaint=$(docker info 2>&1 >/dev/null) || die "Docker does not answer: $complaint"
  for device in "${devices[@]}"; do
    [[ -e $device ]] || die "$device does not exist. Is the amdgpu driver loaded? --device names other devices."
  done
}

choose_python() {
  if [[ -z $python ]]; then
    local packages=core
    [[ -z $demo && $engine != llmcompressor && ($runtime == docker || -n $server_python) ]] || packages=dev
    if [[ -n $dry_run ]]; then
      show "$root/tools/setup_env.sh" "$packages" && python=PYTHON
    else
      python=$("$root/tools/setup_env.sh" "$packages") || die "the Python environment could not be set up."
    fi
  fi
  : "${server_python:=$python}"
  local interpreter
  for interpreter in "$python" "$server_python"; do
    [[ -n $dry_run ]] || command -v "$interpreter" >/dev/null || die "there is no Python at $interpreter."
  done
  # The helpers import the project's modules, and the user's relative paths must keep their meaning.
  export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
  checks=("$python" "$root/tools/run_checks.py")
}

claim_folder() {
  [[ -z $dry_run ]] || return 0
  [[ -d $state || -z $(ls -A "$out" 2>/dev/null) ]] || die "$out holds files that are not ours. Name another --out."
  mkdir -p "$state" "$out/logs" || die "cannot write to $out. Name another --out."
  local holder
  if ! ln -s "$$" "$state/lock" 2>/dev/null; then
    holder=$(readlink "$state/lock")
    if [[ $holder != "$$" ]] && kill -0 "$holder" 2>/dev/null; then
      die "process $holder is using $out. If that is not run_all.sh, remove $state/lock."
    fi
    ln -sf "$$" "$state/lock"
  fi
  locked=1
}

prepare_requests() {
  local prepare=("$python" "$root/parity.py" prepare "${selection[@]}")
  if [[ -n $demo ]]; then
    if [[ -n $draw_images$CI ]] || ! time_limit=20 try_step commons "${prepare[@]}" --image-dir "$image_dir"; then
      # Not into the cache, where a later run would take them for the real ones.
      image_dir=$out/drawn-images
      say "Drawing images in place of those on Commons"
      step draw-images "$python" "$root/tools/draw_images.py" "$image_dir"
    fi
  fi
  step requests "${prepare[@]}" --image-dir "$image_dir"
}

make_miniature() {
  local inputs
  inputs=$(digest_files "$root"/tools/make_{miniature,standin}.py "$root/parity.py")
  if ! is_done miniature "$inputs" "$src"/*; then
    say "Making a miniature Clef with random weights"
    quietly rm -rf "$src"
    step miniature "$python" "$root/tools/make_miniature.py" "$src"
    mark_done miniature "$inputs" "$src"/*
  fi
}

prepare_runtime() {
  if [[ $runtime == local ]]; then
    capture versions-server "$server_python" "$root/tools/print_versions.py" kserve torch torchvision transformers
  else
    build_image
    docker_run_command
    capture versions-server "${docker_run[@]}" --entrypoint python3 "$image" /opt/clef/print_versions.py --gpu vllm
  fi
}

build_image() {
  local files=("$root/docker/Dockerfile" "${SERVER_FILES[@]}" "$root/tools/print_versions.py") variable
  local build=(docker build --build-arg "BASE_IMAGE=$base_image")
  # The tag follows what goes into the image, so an image that has it is current.
  image=clef-fp8-server:$(digest "$base_image" "$(digest_files "${files[@]}")")
  if [[ -z $dry_run ]] && docker image inspect "$image" >/dev/null 2>&1; then
    say "Image $image: already built"
    return
  fi
  say "Building $image from $base_image"
  for variable in "${PROXY_VARIABLES[@]}"; do
    [[ -z ${!variable} ]] || build+=(--build-arg "$variable")
  done
  # A context of its own: the checkout may hold gigabytes of environments and weights.
  quietly rm -rf "$state/image"
  quietly mkdir "$state/image"
  quietly cp -R "$root"/{docker/Dockerfile,serve_clef.py,clef_fp8,tools/print_versions.py} "$state/image"
  step image "${build[@]}" --tag "$image" "$state/image"
}

download() {
  model=$src
  if [[ -z $demo && ! -d $src ]]; then
    say "Downloading $src"
    capture download "$python" "${converter[@]}" --download-only
    if [[ -n $dry_run ]]; then model=SNAPSHOT; else model=$(<"$state/download"); fi
  fi
  # This also checks the server's options, and that the source is a whole Clef release.
  capture describe "$server_python" "$root/serve_clef.py" "$model" "${server_args[@]}" --describe
}

quantize() {
  say "Making the $scheme copy in $dst"
  # With --resume, a finished copy is only checked: against its source, its options and its manifest.
  local convert=("$python" "${converter[@]}" --dst "$dst" --resume)
  if [[ -e $dst && $dst == "$out-weights" && -e $state/made-weights ]]; then
    if ! try_step quantize "${convert[@]}"; then
      say "The copy from an earlier run does not match this one: making it again"
      rm -rf "$dst"
      step quantize "${convert[@]}"
    fi
  else
    [[ -n $dry_run || -e $dst || $dst != "$out-weights" ]] || touch "$state/made-weights"
    step quantize "${convert[@]}"
  fi
  [[ -z $dry_run ]] || return 0
  # From here on the folder changes, and an earlier verdict must not pass for this run's.
  rm -f "$out"/parity-report.*
  cp "$dst/MANIFEST.json" "$out/MANIFEST.json"
  write_versions >"$out/versions.txt"
}

write_versions() {
  printf '# clef-fp8\n%s\n' "$(git -C "$root" describe --always --dirty 2>/dev/null || echo 'not a git checkout')"
  printf '\n# converter and parity.py\n%s\n' "$(<"$state/versions-host")"
  printf '\n# server (%s)\n%s\n' "$runtime" "$(<"$state/versions-server")"
  if [[ $runtime == docker ]]; then
    docker --version
    printf 'image %s from %s, %s\n' "$image" "$base_image" "$(docker image inspect --format '{{.Id}}' "$image")"
  fi
  printf '\n# source\n%s\n' "$(<"$state/describe")"
}

# ask LABEL source|copy FOLDER: start a server of its own, confirm its weights, ask it everything, and stop it.
ask() {
  local label=$1 side=$2 folder=$3 run=$out/$1.json inputs=''
  local url=http://127.0.0.1:$port/v1/models/$MODEL_NAME:predict
  [[ -n $dry_run ]] || inputs=$(digest_ask_inputs "$side")
  if is_done "$label" "$inputs" "$run"; then
    say "Asking $label: already done"
    return
  fi
  say "Serving $label from $folder"
  start_server "$label" "$folder"
  time_limit=$start_timeout step "confirm-$label" "${checks[@]}" confirm "$out/MANIFEST.json" "$side" "$folder" "$url"
  say "Asking $label"
  step "ask-$label" "$python" "$root/parity.py" run --label "$label" --out "$run" --url "$url" \
    "${selection[@]}" --image-dir "$image_dir"
  stop_server
  mark_done "$label" "$inputs" "$run"
}

# Everything that can change an answer: the model's files, the server and its settings, and the requests.
digest_ask_inputs() {
  digest "$("${checks[@]}" hashes "$out/MANIFEST.json" "$1")" \
    "$runtime" "$image" "$gpu" "${devices[@]}" "${docker_args[@]}" "${server_args[@]}" "${selection[@]}" \
    "$(digest_files "$state/versions-server" "${SERVER_FILES[@]}" "$root/parity.py")" \
    "$(digest_files "${request_files[@]}" "$image_dir"/*)"
}

report() {
  say "Comparing"
  local status=0
  try_step compare "$python" "$root/parity.py" compare "$out/bf16.json" "$out/$scheme.json" "${limits[@]}" \
    --noise "$out/bf16-again.json" --report "$out/parity-report.md" --json "$out/parity-report.json" || status=$?
  [[ -z $dry_run ]] || return 0
  [[ $status -le 1 && -s $out/parity-report.md ]] || die "the runs could not be compared. See $out/logs/compare.log."
  printf '%s\n' "$out/parity-report.md"
  if [[ -n $demo ]]; then verdict=0; else verdict=$status; fi
  exit "$verdict"
}

# ---- The server ----

start_server() {
  local folder=$2 command
  if [[ $runtime == local ]]; then
    command=("$server_python" "$root/serve_clef.py" "$folder" "${server_args[@]}" --host 127.0.0.1 --port "$port")
    [[ -z $gpu ]] || command=(env "HIP_VISIBLE_DEVICES=$gpu" "CUDA_VISIBLE_DEVICES=$gpu" "${command[@]}")
  else
    docker_run_command
    mount_model "$folder"
    command=("${docker_run[@]}" --publish "127.0.0.1:$port:8080" "$image" /model "${server_args[@]}" --port 8080)
  fi
  command+=(--name "$MODEL_NAME")
  if [[ -n $dry_run ]]; then
    show "${command[@]}"
    return
  fi
  server_log=$out/logs/serve-$1.log
  start_job "${command[@]}" >"$server_log" 2>&1
  server=$!
}

docker_run_command() {
  local device variable
  container=clef-fp8-$$-$RANDOM$RANDOM
  docker_run=(docker run --rm --init --name "$container" --group-add video --ipc=host)
  for device in "${devices[@]}"; do docker_run+=(--device "$device"); done
  docker_run+=(--env "HIP_VISIBLE_DEVICES=${gpu:-0}")
  # A name with no value makes Docker read the value itself, so a proxy's password is on no command line.
  for variable in "${PROXY_VARIABLES[@]}"; do
    [[ -z ${!variable} ]] || docker_run+=(--env "$variable")
  done
  docker_run+=("${docker_args[@]}")
}

# A Hub snapshot's files are links out of its folder, so there each link's target is mounted in its place.
mount_model() {
  local file
  if [[ -z $(find "$1/" -maxdepth 1 -type l 2>/dev/null) ]]; then
    mount_read_only "$1" /model
  else
    for file in "$1"/*; do
      [[ ! -f $file ]] || mount_read_only "$(realpath "$file")" "/model/${file##*/}"
    done
  fi
}

# Docker reads --mount as a line of CSV, so quoted fields can hold commas and quotes.
mount_read_only() {
  docker_run+=(--mount "type=bind,\"source=${1//\"/\"\"}\",\"target=${2//\"/\"\"}\",readonly")
}

stop_server() {
  [[ -z $dry_run ]] || return 0
  [[ -z $container ]] || docker stop -t "$STOP_SECONDS" "$container" >/dev/null 2>&1 || true
  stop_job "$server"
  # Again, in case the client was still creating the container when we asked it to stop.
  [[ -z $container ]] || docker rm --force "$container" >/dev/null 2>&1 || true
  server='' container=''
}

show_server_log() {
  printf 'The end of %s:\n' "$server_log" >&2
  tail -n 30 "$server_log" | sed 's/^/  | /' >&2
}

# ---- Running commands ----

job='' server='' container='' image='' locked='' verdict='' time_limit='' output=''

say() { printf '== %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 2
}

show() { printf '%q' "$1" && printf ' %q' "${@:2}" && echo; }

quietly() { if [[ -n $dry_run ]]; then show "$@"; else "$@"; fi; }

# step NAME COMMAND...: run it, with its output on standard error and in logs/NAME.log, and stop if it fails.
step() {
  try_step "$@" && return
  [[ -z $server ]] || show_server_log
  die "the step $1 failed. See $out/logs/$1.log. Once that is mended, the same command carries on."
}

# capture NAME COMMAND...: a step whose standard output goes to a file in $state.
capture() { output=$state/$1 step "$@"; }

# The command runs as a job, so that a signal, a dead server or the time limit is acted on at once.
try_step() {
  local name=$1 started=$SECONDS status=0
  shift
  if [[ -n $dry_run ]]; then
    show "$@"
    return
  fi
  start_job run_logged "$out/logs/$name.log" "$@"
  job=$!
  while kill -0 "$job" 2>/dev/null; do
    if [[ -n $server ]] && ! kill -0 "$server" 2>/dev/null; then
      wait "$server" || status=$?
      show_server_log
      die "the server ended with status $status during $name."
    fi
    if [[ -n $time_limit ]] && ((SECONDS - started > time_limit)); then
      printf 'The step %s took more than %s seconds.\n' "$name" "$time_limit" >&2
      stop_job "$job"
      job=''
      return 2
    fi
    sleep 0.05
  done
  wait "$job" || status=$?
  job=''
  return "$status"
}

run_logged() {
  local log=$1
  shift
  trap : TERM # like tee, outlive the command: waiting for this job then waits for it and its last words
  { printf '$ ' && show "$@"; } >>"$log"
  if [[ -n $output ]]; then "$@" 2>&1 >"$output"; else "$@" 2>&1; fi | (trap '' TERM && tee -a "$log" >&2)
}

# Each job gets a process group of its own: stopping it stops its children, and nothing else.
start_job() {
  set -m
  "$@" </dev/null &
  set +m
}

stop_job() {
  [[ -n $1 ]] || return 0
  local started=$SECONDS
  {
    kill -TERM -- "-$1" || true
    while kill -0 "$1" && ((SECONDS - started < STOP_SECONDS)); do sleep 0.05; done
    kill -KILL -- "-$1" || true
    wait "$1" || true
  } 2>/dev/null
}

clean_up() {
  local status=$? pid
  trap '' HUP INT TERM
  set +e
  stop_job "$job"
  stop_server
  for pid in $(jobs -pr); do stop_job "$pid"; done # one that a signal caught before its id was noted
  [[ -z $locked ]] || rm -f "$state/lock"
  ((status <= 128)) || echo "Stopped. Run the same command again to carry on." >&2
  # Only a verdict may end the run with 1.
  [[ $status != 1 || -n $verdict ]] || status=2
  exit "$status"
}

# ---- Finished steps ----

sha256() { if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi | cut -c 1-16; }

digest() { printf '%s\0' "$@" | sha256; }

digest_files() {
  local file
  for file; do
    [[ ! -f $file ]] || { printf '%s ' "${file##*/}" && sha256 <"$file"; }
  done | sha256
}

# mark_done NAME INPUTS OUTPUT...: a step counts as done while its inputs and its output files stay as they were.
mark_done() { [[ -n $dry_run ]] || digest "$2" "$(digest_files "${@:3}")" >"$state/$1.done"; }

is_done() {
  [[ -z $dry_run && -f $state/$1.done && $(<"$state/$1.done") == "$(digest "$2" "$(digest_files "${@:3}")")" ]]
}

main "$@"
