"""The heads that take the place of the classifier. They are part of the model."""
