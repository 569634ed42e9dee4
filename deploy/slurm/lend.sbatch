#!/bin/bash
# Lends a running job a spare node, until that job ends. Give it the job's run directory, --nnodes and command:
#   sbatch --partition=urgent --gpus-per-node=8 lend.sbatch \
#       --run-dir samestep-runs/slurm-1234 --nnodes 8 --nproc-per-node 8 train.py
# For a Pyxis container, set SAMESTEP_IMAGE and SAMESTEP_MOUNTS as for train.sbatch. The run directory must be mounted.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --signal=TERM@180

container=()
if [[ $SAMESTEP_IMAGE ]]; then
    mounts=$PWD:$PWD${SAMESTEP_MOUNTS:+,$SAMESTEP_MOUNTS}
    container=(--container-image="$SAMESTEP_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
fi

srun --no-kill --kill-on-bad-exit=0 --wait=0 "${container[@]}" samestep run --shutdown-timeout 120 "$@"
