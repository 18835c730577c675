"""This package samples from the stock model, and reads a shared prefix, such as a book, once for all of its prompts."""
