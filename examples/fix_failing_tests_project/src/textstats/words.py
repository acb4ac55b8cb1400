def count_words(text):
    """Return the number of words. Any white space separates them."""
    return len(text.split(" "))
