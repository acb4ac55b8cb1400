"""The parts of `teamrunner serve`."""
