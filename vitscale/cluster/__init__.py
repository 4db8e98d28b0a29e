"""Slurm, through submitit: submitting, the job, and requeueing it."""
