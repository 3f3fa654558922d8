"""A real package, or the `tests` that torch-fidelity installs would hide it from the benchmarks."""
