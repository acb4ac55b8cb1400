"""Reading agent definitions from the files that people already have."""
