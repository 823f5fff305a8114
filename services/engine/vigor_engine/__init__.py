"""The built-in engine: transformers behind the routes of vLLM."""
