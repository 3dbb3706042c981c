"""Paddle's saved programs, run on XLA."""
