"""Predict the memory and the speed of a run. Importing this package loads no torch."""
