"""The `despina` command."""
