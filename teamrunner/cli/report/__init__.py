"""A run as one HTML file. Python works out what happened, and the page's script draws it."""
