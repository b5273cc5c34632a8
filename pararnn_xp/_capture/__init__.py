"""From a call's arguments and its Python function to a graph, or else to the plain loop."""
