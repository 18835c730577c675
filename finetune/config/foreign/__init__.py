"""This package translates the settings of axolotl, LlamaFactory and TRL into a recipe, and accounts for each key."""
