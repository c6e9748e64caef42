"""From a config to CUDA text."""
