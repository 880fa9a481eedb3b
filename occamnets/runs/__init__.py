"""The folders that the commands write: their formats, their readers and their one writer."""
