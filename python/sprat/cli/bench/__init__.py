"""`sprat bench`."""
