"""Measuring a model: evaluators, predictions, embeddings, probes and reports."""
