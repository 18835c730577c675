"""`finetune report` reads run folders, ranks the runs, and shows them as a table, a CSV file or an HTML page."""
