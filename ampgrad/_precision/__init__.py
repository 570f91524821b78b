"""Loss scaling and master weights."""
