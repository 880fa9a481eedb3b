"""Find a shortcut with a shallow layer, and refit the last layers to do without it."""
