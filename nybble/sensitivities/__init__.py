"""`sensitivity`: its measurement, the table that it returns, and the heat map of that table."""
