"""A whole window of 8 micro-batches, on models written as their users write them."""
