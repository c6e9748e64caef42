"""`og.fuse`: traces a torch function, derives its gradient, and runs the kernels that its graph is cut into."""
