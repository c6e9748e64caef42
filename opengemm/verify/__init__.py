"""Checking a kernel's results, and timing it."""
