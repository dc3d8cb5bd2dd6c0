"""The float models of the race. Importing this module loads neither torch nor transformers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from benchmarks.race import inputs

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Model:
    """A model by its name on the Hugging Face hub. Without one, it is MobileNetV2 with seeded weights.

    One with `tokens` reads text, and any other photographs. One that reads text is an encoder, unless it
    `classifies`. One that is not `quantized` races in float32.
    """

    name: str
    title: str
    hub: str | None
    transformer: bool
    tokens: int = 0
    quantized: bool = True
    classifies: bool = False

    def samples(self, split: inputs.Split) -> inputs.Arrays:
        return (
            inputs.passages(split, self.hub, self.tokens)
            if self.tokens and self.hub
            else inputs.photos(split)
        )

    def load(self) -> torch.nn.Module:
        """The model as a module from tensors to one tensor: class logits, or the last hidden state."""
        import torch
        import transformers

        class Classifier(torch.nn.Module):
            def __init__(self, model: Any) -> None:
                super().__init__()
                self.model = model

            def forward(self, pixel_values: torch.Tensor) -> Any:
                return self.model(pixel_values).logits

        class Encoder(torch.nn.Module):
            def __init__(self, model: Any, output: str = "last_hidden_state") -> None:
                super().__init__()
                self.model, self.output = model, output

            def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
                return self.model(input_ids, attention_mask)[self.output]

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        wrapped: torch.nn.Module
        if self.hub is None:
            wrapped = Classifier(_seeded_mobilenet())
        elif self.classifies:
            wrapped = Encoder(
                transformers.AutoModelForSequenceClassification.from_pretrained(self.hub), "logits"
            )
        elif self.tokens:
            # X86InductorQuantizer fails on a pooler whose output is unused.
            wrapped = Encoder(transformers.AutoModel.from_pretrained(self.hub, add_pooling_layer=False))
        else:
            wrapped = Classifier(transformers.AutoModelForImageClassification.from_pretrained(self.hub))
        return wrapped.eval().requires_grad_(False)


def _seeded_mobilenet() -> Any:
    """MobileNetV2 with random weights, and batch norms fitted to the calibration photographs.

    An untrained network with unit-variance layers is chaotic: it amplifies rounding until int8 keeps
    nothing of the signal. Positive shifts before the activations and small residual branches, both of which
    training also finds, keep it in a regime where its accuracy still tells a right answer from a wrong one.
    """
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model: Any = transformers.MobileNetV2ForImageClassification(config)
    for name, norm in model.named_modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            if "reduce_1x1" not in name:
                torch.nn.init.constant_(norm.bias, 1.5)
            elif getattr(model.get_submodule(name.rsplit(".", 2)[0]), "use_residual", False):
                torch.nn.init.constant_(norm.weight, 0.3)
    with torch.no_grad():
        model.train()(torch.from_numpy(inputs.photos("calibration")["pixel_values"]))
    return model


_RESNET, _MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"

MODELS = {
    model.name: model
    for model in (
        Model("resnet50", "ResNet-50", _RESNET, transformer=False),
        Model("mobilenet", "MobileNetV2", None, transformer=False),
        Model("minilm", "MiniLM", _MINILM, transformer=True, tokens=128),
        Model("minilm-512", "MiniLM at 512 tokens", _MINILM, transformer=True, tokens=512),
        Model("bert", "BERT-base", "google-bert/bert-base-uncased", transformer=True, tokens=128),
        Model("vit", "ViT-base", "google/vit-base-patch16-224", transformer=True),
        Model("resnet50-f32", "ResNet-50 in float32", _RESNET, transformer=False, quantized=False),
        Model("minilm-f32", "MiniLM in float32", _MINILM, transformer=True, tokens=128, quantized=False),
    )
}
