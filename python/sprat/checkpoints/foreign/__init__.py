"""Readers of the checkpoints that other tools write."""
