"""Built-in problems with known optima."""
