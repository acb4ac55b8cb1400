"""`TeamRunner`, and the driver that makes the calls that the scheduler asks for."""
