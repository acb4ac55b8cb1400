"""Teams that a model designs, teams with a formation, and team files."""
