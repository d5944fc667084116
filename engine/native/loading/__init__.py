"""From a checkpoint, or from the quantised weights that were kept of it, to a loaded span."""
