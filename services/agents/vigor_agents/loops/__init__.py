"""The agents that we supply. Each is a function of an `Episode`, as a user's own is."""
