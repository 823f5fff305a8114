"""The endpoint that agents call. An episode's API key says which episode a request is for."""
