"""Arithmetic about models and hardware. Imports no torch."""
