"""Open a model, whether it is a name, a hub id, a checkpoint, a saved folder or a run."""
