"""`finetune eval`: a model's loss and generated answers on held-out chats, and their score."""
