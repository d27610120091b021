"""What a trace and the mesh tell each other about layouts."""
