"""Where runs are kept, so that they outlive their process. Start at `protocol.py`."""
