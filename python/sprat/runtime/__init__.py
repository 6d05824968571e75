"""The native libraries: finding them, choosing among them, and calling them."""
