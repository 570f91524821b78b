"""What the benchmarks share with one another, with the notebooks and with the tests."""
