"""Programs that each take one sample in a contestant's environment, and print it as JSON."""
