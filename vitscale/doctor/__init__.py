"""What the machines of a job offer, and what there would stop or slow a run."""
