"""A run's folder, its host snapshot, the watchdog over its ranks, and reports."""
