"""Turns a step of any model into one CUDA graph, with fewer launches than its code asks for."""
