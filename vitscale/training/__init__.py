"""A training run: its set-up, its loop and its records."""
