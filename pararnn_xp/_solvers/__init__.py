"""The methods that solve a job, the driver that they iterate in, and the rules that accept their results."""
