"""Prints a traced rule as C++ or Triton, or runs it as torch operators."""
