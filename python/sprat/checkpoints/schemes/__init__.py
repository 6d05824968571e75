"""From the tensors that a writer saved for a layer to its weight. No scheme knows a file."""
