#!/bin/bash
# Trains on all of the job's nodes but one, which waits as a spare. Submit it from a directory that they share:
#   sbatch --nodes=9 --gpus-per-node=8 train.sbatch --nproc-per-node 8 train.py
# For a Pyxis container, set SAMESTEP_IMAGE to an image that has samestep, and SAMESTEP_MOUNTS to any further mounts.
#SBATCH --nodes=9
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

if ((SLURM_JOB_NUM_NODES < 3)); then
    echo "train.sbatch needs two nodes to train on and a spare; give sbatch --nodes=3 or more" >&2
    exit 2
elif [[ $SAMESTEP_RUN_DIR == *://* ]]; then
    echo "SAMESTEP_RUN_DIR must be a path; to keep checkpoints at a URL, give that as --checkpoint-dir" >&2
    exit 2
fi

SAMESTEP_RUN_DIR=$(realpath -m "${SAMESTEP_RUN_DIR:-samestep-runs/slurm-$SLURM_JOB_ID}")
export SAMESTEP_RUN_DIR
files=$SAMESTEP_RUN_DIR/slurm
mkdir -p "$files" || exit 1
rm -f "$files/exit-status"

container=()
if [[ $SAMESTEP_IMAGE ]]; then
    mounts=$PWD:$PWD,$SAMESTEP_RUN_DIR:$SAMESTEP_RUN_DIR${SAMESTEP_MOUNTS:+,$SAMESTEP_MOUNTS}
    container=(--container-image="$SAMESTEP_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
    # A container has no sinfo, so the job reads about drains from this file.
    list_drains() {
        sinfo --all --noheader --Node --states=drain,fail --format='%N %T %E' >"$files/drains.new" &&
            mv "$files/drains.new" "$files/drains"
    }
    list_drains
    while sleep 5; do list_drains 2>/dev/null; done &
    lister=$!
    disown
fi

# Shortly before the time limit. Without --batch or --full, only the job's steps get the signal.
trap 'is_out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun --no-kill --kill-on-bad-exit=0 --wait=0 "${container[@]}" \
    samestep run --nnodes $((SLURM_JOB_NUM_NODES - 1)) --shutdown-timeout 120 "$@" &
wait $!
status=$?
wait  # the signal ends the first wait early
[[ $lister ]] && kill "$lister"

# srun's status is that of its worst task, which may be one that was killed and replaced long ago.
if [[ -s $files/exit-status ]]; then
    status=$(<"$files/exit-status")
fi
if [[ $status == 75 || ($is_out_of_time && $status != 0) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
