"""Grades math answers. Runs in worker processes, so it imports nothing of the service."""
