"""The ready-made training loop, and the jobs that the command line runs."""
