"""Internal: status, history, diff, explain and the page. Nothing here changes the table."""
