"""The services of a run as local processes, none of which outlives the command."""

from vigor_cli.stack.local import LocalStack, local_stack

__all__ = ["LocalStack", "local_stack"]
