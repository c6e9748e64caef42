"""Choosing a config: the store, the tuner, and sweeps over many problems and GPUs."""
