"""A loaded entry point and how to call it, on a GPU or in the simulator."""
