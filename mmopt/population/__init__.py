"""One optimizer for several models."""
