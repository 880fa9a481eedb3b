"""What any layer may use: inputs, files, display, probing and copying models, and answers."""
