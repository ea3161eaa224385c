"""Making the base model, from a folder of tables and synthetic series."""
