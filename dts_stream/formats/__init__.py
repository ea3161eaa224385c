"""Messages and files, in and out."""
