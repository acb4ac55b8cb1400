"""Every scheduling decision, with no I/O, clock or randomness."""
