"""Checkpoints as files and tensors. Nothing here knows of transformers."""
