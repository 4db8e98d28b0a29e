"""What vitscale writes to disk: atomic writes, versioned JSON files and the run folder."""
