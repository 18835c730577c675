"""What lies outside the process: files and their hashes, the Hub, the host and its devices."""
