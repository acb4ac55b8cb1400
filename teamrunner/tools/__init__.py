"""Tools that a model can call, and the permissions that gate them."""
