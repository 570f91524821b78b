"""Local SGD: the skeleton, and its parts for when to sync, what to send and how to apply it."""
