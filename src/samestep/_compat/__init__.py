"""Every private torch name that samestep uses, and every patch that it applies to torch."""
