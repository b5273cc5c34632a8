"""What users call: `solve`, the linear solvers, `linearize`, `explain`, `diagnose` and the command."""
