"""What an executor is, and what it can learn and report while it is called."""
