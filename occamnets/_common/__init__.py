"""What any layer may use: files and folders, batches, modules, tables and progress bars."""
