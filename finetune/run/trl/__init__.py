"""`SFTTrainer` and `DPOTrainer` take TRL's arguments, and turn them into a recipe and shards for our Trainer."""
