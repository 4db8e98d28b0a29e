"""What speed.py measures. Each module has one kind of case, and gives rows for the results."""
