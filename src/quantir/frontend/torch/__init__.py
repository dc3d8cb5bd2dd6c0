"""The PyTorch importer: `torch.export`, then one rule for each op of the exported graph."""

from quantir.frontend.torch.exporting import export_model
from quantir.frontend.torch.importer import import_program

__all__ = ["export_model", "import_program"]
