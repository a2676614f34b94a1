"""Internal: status, audit, report and doctor. Nothing here changes the table."""
