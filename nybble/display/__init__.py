"""Shows results in a terminal, a notebook, a spreadsheet or a picture."""
