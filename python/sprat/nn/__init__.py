"""The layer, and swapping it into models."""
