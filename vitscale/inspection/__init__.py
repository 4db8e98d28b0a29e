"""The ViT paper's figures of what a model has learned."""
