"""Weight pushes: Shoal beside gloo, Ray and memcpy. See docs/benchmarks.md."""
