"""Users' files -> records -> conversations -> tokens and masks."""
