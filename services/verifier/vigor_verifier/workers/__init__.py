"""Processes that do the work which may have to be killed. They speak JSON Lines on pipes."""
