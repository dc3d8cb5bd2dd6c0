"""Train a small network on scikit-learn's digits with fake quantization, then compile it to integers.

Training goes through torch.compile, where Quantir runs the fake quantizers, forward and backward. The trained
model then compiles as it is. This needs the `examples` extra, and downloads nothing.
"""

import argparse
import warnings

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.ao import quantization

import quantir

BATCH = 64


def digits():
    """Training images and labels, then test images and labels."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(data.target)
    train, test = train_test_split(range(len(labels)), test_size=0.25, random_state=0, stratify=labels)
    return images[train], labels[train], images[test], labels[test]


def network():
    """Two convolutions and a linear layer, with stock fake quantizers on weights and activations."""
    model = nn.Sequential(
        quantization.QuantStub(),
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    model.qconfig = quantization.get_default_qat_qconfig("onednn")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2"], ["3", "4"]]))


def train(model, images, labels, epochs):
    forward = torch.compile(model, backend="quantir", fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for epoch in range(epochs):
        losses = []
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(forward(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: loss {sum(losses) / len(losses):.3f}")


def main(epochs):
    """Returns the accuracies of the fake-quantized model and of the compiled one, and the report."""
    torch.manual_seed(0)
    train_images, train_labels, test_images, test_labels = digits()
    model = network()
    train(model, train_images, train_labels, epochs)

    model.eval().apply(quantization.disable_observer)
    compiled = quantir.compile(model, (test_images,))
    with torch.no_grad():
        simulated, integer = (run(test_images).argmax(1) == test_labels for run in (model, compiled))
    print(compiled.report())
    for name, correct in (("fake-quantized, eager", simulated), ("integer, Quantir", integer)):
        print(f"{name}: {correct.sum()} of {len(correct)} right ({correct.float().mean():.1%})")
    return simulated.float().mean().item(), integer.float().mean().item(), compiled.report()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    main(parser.parse_args().epochs)
