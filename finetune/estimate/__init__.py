"""What a run will cost before it starts: its memory, its disk, its arithmetic and its hours."""
