"""Typed settings, and the readers that produce them."""
