"""`finetune report`: run folders read into a ranking and a page."""
