"""Local SGD: the skeleton, and the rules for when it syncs."""
