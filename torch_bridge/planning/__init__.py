"""Will it fit? Compiles a model for chips that are not there, in a process of its own."""
