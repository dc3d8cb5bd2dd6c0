"""The `quantir` and `quantir-opt` commands. `main.py` lists the subcommands, one module each."""
