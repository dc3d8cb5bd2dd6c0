"""The runners of the race: how each one compiles a prepared model, and how it runs the result.

Each imports its tool only when asked, so that a worker's memory is that of one tool.
"""

from __future__ import annotations

import json
import re
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.race import prepare
from benchmarks.race.inputs import Arrays
from benchmarks.race.models import Model
from benchmarks.race.prepare import Case
from benchmarks.timing import Cost, charged_to


@dataclass(frozen=True)
class Loaded:
    """A model ready to call. `run` takes one batch by input name and returns the only output."""

    run: Callable[[Arrays], Any]
    compile_cost: Cost | None = None
    count_integer_contractions: Callable[[], int] = lambda: 0
    why_float: tuple[str, ...] = ()


@dataclass(frozen=True)
class Runner(ABC):
    """One way to run a model.

    `source` prepares the file that it starts from, and `simulated` that graph's outputs with no optimization.
    `saturates` marks u8 x s8 kernels that clip their sums on an x86 processor without VNNI.
    """

    name: str
    title: str
    source: Callable[[Case], Path]
    simulated: Callable[[Case], Path] | None = None
    saturates: bool = False

    def takes(self, model: Model) -> bool:
        """A float model races only from its ONNX file, and in eager mode."""
        return model.quantized or self.source in (prepare.onnx_file, prepare.float_outputs)

    def artifact(self, case: Case, threads: int) -> Path:
        """The file that `load` reads. What can be done ahead of time is done here, unless it has been."""
        return self.source(case)

    @abstractmethod
    def load(self, case: Case, artifact: Path, threads: int) -> Loaded: ...


class AheadOfTime(Runner):
    """A runner that keeps its compiled model in a file, with a record of what compiling it cost."""

    @abstractmethod
    def file_name(self, threads: int) -> str: ...

    @abstractmethod
    def compile(self, source: Path, target: Path, threads: int, cost: Cost) -> None: ...

    def artifact(self, case: Case, threads: int) -> Path:
        def write(target: Path) -> None:
            cost = Cost()
            self.compile(self.source(case), target, threads, cost)
            target.with_suffix(".cost").write_text(json.dumps(asdict(cost)))

        return prepare.write_once(case.folder / self.file_name(threads), write)


def _recorded_cost(artifact: Path) -> Cost:
    return Cost(**json.loads(artifact.with_suffix(".cost").read_text()))


def _run_in_torch(module: Any, threads: int) -> Callable[[Arrays], Any]:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return lambda batch: module(*prepare.as_tensors(batch))


class Eager(Runner):
    def load(self, case: Case, artifact: Path, threads: int) -> Loaded:
        return Loaded(_run_in_torch(case.model.load(), threads))


class Inductor(AheadOfTime):
    """The PT2E graph, frozen and compiled by AOTInductor, which also takes Python out of the call."""

    def file_name(self, threads: int) -> str:
        return "inductor.pt2"

    def compile(self, source: Path, target: Path, threads: int, cost: Cost) -> None:
        import torch._inductor.utils
        import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer  # noqa: F401 (adds the int8 fusions)

        program = prepare.load_pt2e(source)
        settings = {"freezing": True, "cpp.dynamic_threads": True, "compile_threads": 1}
        with torch.no_grad(), torch._inductor.utils.fresh_cache(), charged_to(cost):
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(target), inductor_configs=settings
            )

    def load(self, case: Case, artifact: Path, threads: int) -> Loaded:
        import torch._inductor

        def count() -> int:
            with zipfile.ZipFile(artifact) as archive:
                (wrapper,) = (name for name in archive.namelist() if name.endswith("wrapper.cpp"))
                return len(re.findall(rb"aoti_torch_cpu__q(?:conv|linear)", archive.read(wrapper)))

        module = torch._inductor.aoti_load_package(str(artifact))
        return Loaded(_run_in_torch(module, threads), _recorded_cost(artifact), count)


@dataclass(frozen=True)
class OpenVino(Runner):
    """OpenVINO. On a processor with bfloat16 it computes the float parts in that, unless `float32` is set."""

    float32: bool = False

    def load(self, case: Case, artifact: Path, threads: int) -> Loaded:
        import openvino

        cost = Cost()
        with charged_to(cost):
            settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
            if self.float32:
                settings["INFERENCE_PRECISION_HINT"] = "f32"
            compiled = openvino.Core().compile_model(artifact, "CPU", settings)
        request = compiled.create_infer_request()

        def count() -> int:
            layers = (op.get_rt_info() for op in compiled.get_runtime_model().get_ops())
            return sum(
                layer["layerType"].astype(str) in ("Convolution", "FullyConnected", "MatMul")
                and layer["runtimePrecision"].astype(str) in ("i8", "u8")
                for layer in layers
            )

        return Loaded(
            lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)[0], cost, count
        )


class OnnxRuntime(Runner):
    def session(self, model: Path, threads: int, optimized_copy: Path | None = None) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        options.add_session_config_entry("session.x64quantprecision", "0" if self.saturates else "1")
        if optimized_copy:
            options.optimized_model_filepath = str(optimized_copy)
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def load(self, case: Case, artifact: Path, threads: int) -> Loaded:
        import onnxruntime  # noqa: F401 (importing is no part of compiling)

        def count() -> int:
            import onnx

            integer = re.compile("QLinear(Conv|MatMul)|QGemm|QAttention|DynamicQuantizeMatMul|.*Integer.*")
            with tempfile.TemporaryDirectory() as folder:
                self.session(artifact, threads, copy := Path(folder, "optimized.onnx"))
                return sum(bool(integer.fullmatch(node.op_type)) for node in onnx.load(copy).graph.node)

        cost = Cost()
        with charged_to(cost):
            session = self.session(artifact, threads)
        return Loaded(lambda batch: session.run(None, batch)[0], cost, count)


class Quantir(AheadOfTime):
    def file_name(self, threads: int) -> str:
        """It changes with any edit to the compiler, so that a race never times an older one's code."""
        from quantir.api.cache import cache_key

        return f"{self.name}-threads{threads}-{cache_key(self.name)[:12]}.quantir"

    def compile(self, source: Path, target: Path, threads: int, cost: Cost) -> None:
        from quantir import compile

        model = prepare.load_pt2e(source) if source.suffix == ".pt2" else source
        with charged_to(cost):
            compiled = compile(model, threads=threads, cache=False)
        compiled.save(target)
        for outdated in source.parent.glob(f"{self.name}-threads{threads}-*"):
            outdated.unlink()

    def load(self, case: Case, artifact: Path, threads: int) -> Loaded:
        import quantir

        return from_quantir(quantir.load(artifact, threads=threads), _recorded_cost(artifact))


def from_quantir(compiled: Any, compile_cost: Cost | None = None) -> Loaded:
    contractions = compiled.program.contractions

    def run(batch: Arrays) -> Any:
        outputs = compiled(*batch.values())
        return outputs[0] if isinstance(outputs, tuple) else outputs

    return Loaded(
        run,
        compile_cost,
        lambda: sum(contraction.integer for contraction in contractions),
        tuple(f"{each.node}: {each.why}" for each in contractions if not each.integer),
    )


RUNNERS: dict[str, Runner] = {
    runner.name: runner
    for runner in (
        Eager("eager", "Eager float32", prepare.float_outputs),
        Inductor("inductor", "Inductor", prepare.pt2e, prepare.pt2e_outputs, saturates=True),
        OpenVino("openvino", "OpenVINO", prepare.int8_openvino, saturates=True),
        OpenVino(
            "openvino-onnx", "OpenVINO, from ONNX", prepare.onnx_file, prepare.onnx_outputs, saturates=True
        ),
        OnnxRuntime("ort", "ONNX Runtime", prepare.onnx_file, prepare.onnx_outputs, saturates=True),
        OnnxRuntime("ort-exact", "ONNX Runtime, exact", prepare.int8_onnx, prepare.onnx_outputs),
        Quantir("quantir", "Quantir, from PT2E", prepare.pt2e, prepare.pt2e_outputs),
        Quantir("quantir-onnx", "Quantir, from ONNX", prepare.onnx_file, prepare.onnx_outputs),
    )
}
