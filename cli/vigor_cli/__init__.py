"""The `vigor` command."""
