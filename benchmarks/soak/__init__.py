"""The real trainer under kills, freezes and SIGTERMs of every part, against an undisturbed run."""
