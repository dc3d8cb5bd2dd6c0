"""What a compiled model needs in order to run. Nothing here imports torch or MLIR."""
