"""A population in one forward and backward pass."""
