"""Submits runs to Slurm through submitit, runs them there, and requeues them."""
