"""The CUDA planners on the host: their candidates, the sweep that times them, and the fit."""
