"""The parts of the benchmark `scale`: a real driver, and simulated nodes, jobs and users."""
