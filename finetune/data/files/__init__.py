"""This package reads what users name as data: files, folders, tables, datasets and their splits.

It yields records, and each record has its place (such as a file and a line) for error messages.
"""
