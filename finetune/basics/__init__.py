"""What every part keeps to: our errors, the console, the limits on input, and hiding secrets."""
