"""Writing a model as Hugging Face files, from a checkpoint or from the ranks' memory."""
