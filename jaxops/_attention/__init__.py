"""Dot-product attention that never holds all its scores."""
