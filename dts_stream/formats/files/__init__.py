"""Tables as people have them: read, put on the grid, filled and written."""
