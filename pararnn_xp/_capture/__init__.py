"""From the user's Python function to a graph, or else to the plain loop."""
