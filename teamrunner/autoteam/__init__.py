"""Teams that a model designs, formations, and team files."""
