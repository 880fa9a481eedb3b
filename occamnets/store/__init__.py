"""Every folder that we write. formats.py lists the files, and loading.py opens any folder."""
