"""The files that people edit: saved plans and team files."""
