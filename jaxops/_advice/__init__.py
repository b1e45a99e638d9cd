"""Finds the places in a traced function where jaxops would help."""
