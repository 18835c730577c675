"""One module per command. Each has `main(argv)`, and imports its heavy parts only after parsing its flags."""
