"""Speed and memory against peers, in one run. `make bench` runs them all."""
