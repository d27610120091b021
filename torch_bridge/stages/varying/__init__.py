"""Which axes and numbers of a call are symbols, so that one program serves many such calls."""
