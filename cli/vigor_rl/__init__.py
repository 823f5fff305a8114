"""Training and serving from a script or a notebook."""
