"""What `vitscale check` finds out about a data set."""
