"""The destinations that metrics can be sent to, a file each."""
