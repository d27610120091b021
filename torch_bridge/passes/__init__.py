"""Graph in, graph out. Each pass can be run, and left out, alone."""
