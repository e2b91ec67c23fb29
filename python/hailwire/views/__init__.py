"""How things read to a person, for the command line and the console alike."""
