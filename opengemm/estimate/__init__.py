"""A time for a kernel with no GPU: a sample of its simulated instructions, played against a table of rates."""
