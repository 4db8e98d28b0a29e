"""The speed and memory of training: measured on this machine, or predicted by the null GPU."""
