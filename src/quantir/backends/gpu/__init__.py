"""The Vulkan, CUDA, ROCm and Metal back ends: linalg, in forms that IREE compiles exactly and well."""
