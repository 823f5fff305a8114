"""`vigor doctor`: tries each thing that a long run depends on, and says how to mend it."""
