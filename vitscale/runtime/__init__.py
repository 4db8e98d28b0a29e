"""The process that vitscale runs in: its launcher, its workers, its signals and its console."""
