"""Processes, shell lines, the sandbox and private copies."""
