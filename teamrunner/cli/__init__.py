"""The `teamrunner` command. `app` declares its subcommands."""

from teamrunner.cli.app import main

__all__ = ["main"]
