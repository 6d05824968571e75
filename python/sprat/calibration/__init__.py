"""Choosing codes, and what to prune, by how a layer's outputs change on sample inputs."""
