"""Read and write the files in a model's folder. formats.py lists them."""
