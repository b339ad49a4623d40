"""Scripts for a checkout: benchmarks, peers and cluster launchers."""
