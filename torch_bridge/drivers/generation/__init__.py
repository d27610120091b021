"""`generate`: the model's own code, around compiled programs."""
