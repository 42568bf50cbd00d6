#!/bin/bash
# One tempoact worker on one GPU. Its arguments are those of `tempoact worker`:
#   sbatch --array=1-4 worker.sbatch --join tcp://hub.example.org:5870 --key worker.key
#SBATCH --job-name=tempoact
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --requeue

# At scancel, pre-emption or the time limit, Slurm sends SIGTERM, and SIGKILL after KillWait, which
# is 30 s by default. Without `exec`, the shell would die at once and the job would end with it.
exec tempoact worker --id "slurm-$SLURM_JOB_ID" --grace 25 "$@"
