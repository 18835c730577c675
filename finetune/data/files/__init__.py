"""What users name as data -> records, each with its place: files, folders, tables, datasets and their splits."""
