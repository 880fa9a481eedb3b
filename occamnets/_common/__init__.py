"""What any layer may use: files, batches, tables and progress bars."""
