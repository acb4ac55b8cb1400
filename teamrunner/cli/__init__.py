"""The `teamrunner` command. Each subcommand is a module of `commands`, listed in `app`."""

from teamrunner.cli.app import main

__all__ = ["main"]
