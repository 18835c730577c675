"""An objective says what a step minimises. `base.py` has the interface, and `choice.py` builds a recipe's objective."""
