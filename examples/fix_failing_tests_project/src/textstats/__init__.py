"""Figures about a text."""
