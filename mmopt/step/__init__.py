"""Builds a step's launches from the plan, and runs them."""
