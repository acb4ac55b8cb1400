"""Moved."""

# ruff: noqa
from teamrunner.store.sqlite import _SQLiteJournal as SQLiteJournal
