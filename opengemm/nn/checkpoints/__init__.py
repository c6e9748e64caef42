"""Quantised checkpoints: reading those of other libraries, and saving ours through transformers."""
