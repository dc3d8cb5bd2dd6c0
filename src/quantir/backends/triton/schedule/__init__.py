"""From nests to kernels: what shares a kernel, and how its work is spread over programs and lanes."""
