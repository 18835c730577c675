"""Gets replies to prompts and rates them: over several turns with tools, from a server, and by a scorer."""
