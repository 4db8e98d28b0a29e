"""Reads and writes weights and training state, in vitscale's formats and other libraries'."""
