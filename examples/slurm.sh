#!/usr/bin/env bash
# Convert a model on a Slurm cluster: an array of parts, then the merge.
#
#   examples/slurm.sh 8 --src org/model@REVISION --dst /shared/copy --scheme int8 --no-cache
#
# convert-weights must be on the nodes' PATH, and --dst on a file system that they share. Name a commit, so that no part
# sees a later one. SBATCH_PARTITION, SBATCH_TIMELIMIT and their like reach both jobs.
# If a part fails, run this again: finished parts only check their files, and the others carry on.
set -euo pipefail

parts=${1:?usage: slurm.sh PARTS CONVERT-WEIGHTS-OPTION...}
shift

# Each script comes from standard input, and gets our arguments as they are.
array=$(
  sbatch --parsable --job-name=convert-part --array="0-$((parts - 1))" --cpus-per-task="${CPUS_PER_PART:-8}" \
    --requeue /dev/stdin "$parts" "$@" <<'END'
#!/bin/sh
parts=$1
shift
exec convert-weights "$@" --part "$SLURM_ARRAY_TASK_ID/$parts"
END
)
merge=$(
  sbatch --parsable --job-name=convert-merge --dependency="afterok:${array%;*}" --kill-on-invalid-dep=yes \
    /dev/stdin "$@" <<'END'
#!/bin/sh
exec convert-weights "$@" --merge
END
)
echo "The parts are job ${array%;*}, and the merge is job ${merge%;*}."
