"""One self-contained HTML page that shows where a model fails, and what it looked at."""
