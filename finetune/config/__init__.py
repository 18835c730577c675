"""This package holds the schema of a recipe, reads recipe files and flags, and lays a recipe out on ranks."""
