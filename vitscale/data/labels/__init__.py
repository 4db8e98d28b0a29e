"""Reading labels as people write them, and turning them into numbers."""
