"""What the wrappers share. Nothing here imports the rest of the package."""
