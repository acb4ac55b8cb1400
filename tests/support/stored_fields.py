"""Comparing stored JSON with what today's code makes of it."""


def only_like(stored, read):
    """Leave out of `read` the fields that were added since `stored` was written."""
    if isinstance(stored, dict):
        return {key: only_like(stored[key], read[key]) for key in stored if key in read}
    if isinstance(stored, list):
        return [only_like(*pair) for pair in zip(stored, read, strict=True)]
    return read
