"""From the graph of a step to a program: its lanes, its Jacobian, its tangent and its adjoint."""
