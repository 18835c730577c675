"""Each decoder layer is split into a token-wise `project`, a mixer across tokens, and a token-wise `finish`."""
