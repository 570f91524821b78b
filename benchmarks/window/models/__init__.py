"""One family of models in each file. None is written with ampgrad in mind."""
