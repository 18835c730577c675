"""What every other package stands on: errors, the console, limits, secrets, files, the Hub, the host and the ranks."""
