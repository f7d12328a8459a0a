"""The parts of `compare`: its rows, its checks, its folder, its processes, and the table that results."""
