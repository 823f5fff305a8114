"""The processes that run the user's code, apart from the gateway that it calls."""
