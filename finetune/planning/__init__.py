"""A recipe resolved against its model and data, and estimates of its memory, work and hours."""
