"""The formats that weights and training state are stored in."""
