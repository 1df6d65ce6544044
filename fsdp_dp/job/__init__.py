"""What the command line runs: a config, a text file and a model in, a private model out."""
