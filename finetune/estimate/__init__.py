"""This package estimates what a run will cost before it starts: its memory, disk, arithmetic and hours."""
