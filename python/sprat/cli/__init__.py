"""The `sprat` command."""
