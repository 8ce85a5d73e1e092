"""`ortbridge compare`: which exporter or backend is fastest for a model.

The command's own process never imports PyTorch. It sends jobs (the `*_jobs` modules) to a fork
server, which runs each in a new process.
"""
