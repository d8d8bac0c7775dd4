"""The `winordx` command."""

from winordx.cli.commands import main

__all__ = ["main"]
