"""Scripts that need only the standard library, so that they run in vLLM's and SGLang's images."""

from pathlib import Path

SCRIPTS = Path(__file__).parent
