"""Forward pass, backward pass and optimizer as one program over donated state."""
