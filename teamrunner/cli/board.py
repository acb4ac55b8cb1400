"""Moved."""

# ruff: noqa
from teamrunner.cli.view import Board as Board
