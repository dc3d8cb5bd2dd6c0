"""C programs that link exported libraries, as users build them."""

import copy
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import quantir
from quantir.runtime.targets import host_architecture
from test.llm.helpers import byte_tokenizer, tiny_model
from test.processes import WITH_QEMU
from test.runtime.test_saved_versions import SAVED, TABLE, WEIGHT

HERE = Path(__file__).parent
STRICT = "-Wall -Wextra -Werror"
ON_X86 = pytest.mark.skipif(host_architecture() != "x86_64", reason="the levels are those of x86-64")


@pytest.fixture
def shell(tmp_path, network):
    """Runs a command beside `x.bin`, checks its exit status, and returns what it printed."""
    network[1].numpy().tofile(tmp_path / "x.bin")

    def run(command, status=0):
        done = subprocess.run(shlex.split(command), cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


def test_the_example_gives_the_bits_of_python_with_either_library(fixed, network, shell, tmp_path):
    quantir.export(fixed, tmp_path, "net")
    needed = set(re.findall(r"\[(lib\w+)\.so\.", shell("readelf --dynamic libnet.so")))
    assert "libc" in needed and needed <= {"libc", "libm", "libpthread"}
    symbols = re.findall(r" [A-Z] (\w+)", shell("nm --defined-only libnet.a"))
    assert symbols and all(name.startswith("net_") for name in symbols)
    for library in ("libnet.a -lm -lpthread", "./libnet.so -Wl,-rpath,."):
        shell(f"cc -std=c99 -pedantic {STRICT} example.c {library} -o example")
        assert shell("./example net.weights x.bin y.bin") == "y.bin: float32[1, 10]\n"
        assert (tmp_path / "y.bin").read_bytes() == fixed(network[1].numpy()).tobytes()
    assert "IN   input: float32[1, 3, 48, 48]" in shell("./example net.weights", status=2)
    assert "do not make an array" in shell("./example net.weights y.bin z.bin", status=1)
    assert "not a weights file" in shell("./example x.bin x.bin z.bin", status=1)
    assert not (tmp_path / "z.bin").exists()


@pytest.fixture(scope="module")
def other(network):
    model, x = copy.deepcopy(network)
    return quantir.compile(torch.nn.Sequential(model, torch.nn.Softplus()), (x,), threads=2)


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_two_models_and_the_example_are_clean_under_a_sanitizer(
    fixed, other, network, shell, tmp_path, sanitizer
):
    """One library is built with the sanitizer, and the other as users get it."""
    cc = f"cc {STRICT} -fsanitize={sanitizer} -fno-sanitize-recover=all"
    # Older sanitizers fail to start where addresses are as random as recent kernels make them.
    start = "setarch -R" if subprocess.run(["setarch", "-R", "true"]).returncode == 0 else ""
    for model, name, compiler in ((fixed, "one", cc), (other, "two", None)):
        quantir.export(model, tmp_path, name, cc=compiler)
        shell(f"{cc} example.c lib{name}.a -lm -lpthread -o example")
        shell(f"{start} ./example {name}.weights x.bin {name}.bin")
        assert (tmp_path / f"{name}.bin").read_bytes() == model(network[1].numpy()).tobytes()
    shutil.copy(HERE / "two_models.c", tmp_path)
    wraps = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=mmap,--wrap=pthread_create"
    shell(f"{cc} two_models.c libone.a libtwo.a {wraps} -lm -lpthread -o both")
    assert shell(f"{start} ./both one.weights two.weights x.bin one.bin two.bin") == "done\n"


@ON_X86
@WITH_QEMU
def test_each_cpu_takes_its_best_level_and_gives_the_same_bits(fixed, network, shell, tmp_path):
    model, x = network
    levels = "x86-64-v2,x86-64-v3,armv8,armv8-dotprod,armv8-i8mm"
    quantir.compile(model, (x,), target=levels).save(tmp_path / "all.quantir")
    expected = fixed(x.numpy()).tobytes()
    assert quantir.load(tmp_path / "all.quantir")(x.numpy()).tobytes() == expected
    (tmp_path / "target.c").write_text(
        '#include <stdio.h>\n#include "model.h"\n'
        "__attribute__((destructor)) void say(void) { puts(model_target()); }"
    )
    cpus = {
        "x86_64": {"Nehalem": "x86-64-v2", "Haswell": "x86-64-v3"},
        "aarch64": {"cortex-a53": "armv8", "neoverse-n1": "armv8-dotprod", "max": "armv8-i8mm"},
    }
    for architecture, best in cpus.items():
        quantir.export(tmp_path / "all.quantir", tmp_path, cc=(cc := f"{architecture}-linux-gnu-gcc"))
        shell(f"{cc} -static example.c target.c libmodel.a -lm -lpthread -o example")
        for cpu, level in best.items():
            assert level in shell(f"qemu-{architecture} -cpu {cpu} example model.weights x.bin y.bin").split()
            assert (tmp_path / "y.bin").read_bytes() == expected


@ON_X86
@WITH_QEMU
def test_a_cpu_below_every_level_gets_an_error(shell, tmp_path):
    quantir.export(SAVED / "version2-x86-64-v2.quantir", tmp_path)
    shell("cc example.c libmodel.a -lm -lpthread -o example")
    printed = shell("qemu-x86_64 -cpu core2duo example model.weights x.bin a b", status=1)
    assert "needs at least the CPU level x86-64-v2, and this CPU lacks sse4.1" in printed


@ON_X86
def test_a_file_of_format_1_is_exported_and_the_example_finds_a_varying_size(shell, tmp_path):
    ids = np.array([3, 1, 4])
    ids.tofile(tmp_path / "ids.bin")
    quantir.export(SAVED / "version1-x86-64-v2.quantir", tmp_path)
    shell("cc example.c libmodel.a -lm -lpthread -o example")
    assert shell("./example model.weights ids.bin a b") == "a: float32[3, 20]\nb: float32[3]\n"
    expected = np.maximum((TABLE[ids] - 128) @ WEIGHT.T / 8, 0)
    assert (tmp_path / "a").read_bytes() == expected.astype(np.float32).tobytes()


@pytest.mark.slow
def test_a_language_model_writes_the_tokens_of_transformers(shell, tmp_path):
    model, prompt = tiny_model("llama"), [5, 9, 200, 31, 7]
    settings = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": None}
    expected = model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()
    quantir.LanguageModel(model, tokenizer=byte_tokenizer()).save(tmp_path / "model.quantir")
    quantir.export(tmp_path / "model.quantir", tmp_path)
    shutil.copy(HERE.parents[1] / "examples" / "generate.c", tmp_path)
    shell(f"cc {STRICT} generate.c libmodel.a -lm -lpthread -o generate")
    printed = shell(f"./generate model.weights 8 {' '.join(map(str, prompt))}")
    assert list(map(int, printed.split())) == expected
