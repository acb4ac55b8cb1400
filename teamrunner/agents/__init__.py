"""The built-in executor, and the definitions that shape it."""
