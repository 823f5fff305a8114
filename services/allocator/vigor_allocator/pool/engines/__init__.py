"""One adapter for each dialect of engine."""
