"""Whole data sets: opening, mixing, ordering, checking and packing them."""
