"""Batch inference on a Dask cluster: compile once, and send the compiled model to every worker.

By default this starts two workers on loopback. To scale out, name a running scheduler:

    python examples/dask_batch_inference.py --scheduler tcp://HOST:8786 --target x86-64-v3

The workers need Quantir's runtime, but neither torch nor MLIR. If their CPUs differ from this one, give a
--target that all of them have.
"""

import argparse
import contextlib
import sys

import numpy as np
from dask.distributed import Client, LocalCluster
from sklearn.datasets import load_digits

import quantir


def train_and_compile(images, labels, target):
    import torch  # Here, so that the local workers, which import this file, do without it.
    from torch import nn

    torch.manual_seed(0)
    x, y = torch.from_numpy(images), torch.from_numpy(labels)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    quantized = quantir.quantize(model.eval(), "int8", calibration=[x])
    any_batch = ({0: torch.export.Dim("batch")},)
    # Dask runs one task for each core, so each call keeps to one thread.
    return quantir.compile(quantized, (x,), dynamic_shapes=any_batch, threads=1, target=target)


def classify(batch, model):
    return model(batch).argmax(axis=1)


@contextlib.contextmanager
def connect(scheduler):
    with contextlib.ExitStack() as stack:
        if scheduler is None:
            local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            scheduler = stack.enter_context(LocalCluster(n_workers=2, threads_per_worker=1, **local))
        yield stack.enter_context(Client(scheduler))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler (default: start one here)")
    parser.add_argument("--target", help="the CPU level to compile for (default: this machine's)")
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    images = images.astype(np.float32) / 16
    model = train_and_compile(images[::2], labels[::2], arguments.target)
    batches = np.array_split(images[1::2], 16)

    with connect(arguments.scheduler) as client:
        client.wait_for_workers(1, timeout=60)
        on_workers = client.scatter(model, broadcast=True)
        predictions = np.concatenate(client.gather(client.map(classify, batches, model=on_workers)))
        workers = len(client.nthreads())

    accuracy = np.mean(predictions == labels[1::2])
    print(f"{workers} workers classified {len(predictions)} held-out digits, {accuracy:.1%} of them rightly.")
    if arguments.target is None and not np.array_equal(predictions, classify(images[1::2], model)):
        sys.exit("The workers' answers differ from this process's.")


if __name__ == "__main__":
    main()
