"""A file for each place that metrics can go to."""
