"""The linker's relocations for Arm, on any machine: its image runs under qemu, beside the system linker's."""

import ctypes
import subprocess

from quantir.runtime.linker import LinkedCode
from quantir.runtime.objects import ElfObject, join_objects
from test.processes import WITH_QEMU

SOURCES = {
    "first": """
        .text; .global answer; .global twice
        answer: stp x29, x30, [sp, -16]!
        adrp x1, words; ldrb w0, [x1, :lo12:words + 1]
        ldrh w2, [x1, :lo12:words + 2]; add x0, x0, x2
        ldr w2, [x1, :lo12:words + 4]; add x0, x0, x2
        ldr x2, [x1, :lo12:words + 8]; add x0, x0, x2
        ldr q0, [x1, :lo12:words + 16]; fmov x2, d0; add x0, x0, x2
        add x1, x1, :lo12:words; ldr x2, [x1, 24]; add x0, x0, x2
        bl twice
        adrp x1, :got:twice; ldr x1, [x1, :got_lo12:twice]; blr x1
        adrp x1, pointer; ldr x1, [x1, :lo12:pointer]; blr x1
        ldp x29, x30, [sp], 16; b twice
        .section .rodata; .skip 20000; .balign 32
        words: .quad 0x0123456789abcdef, 1000, 20000, 300000
        .section .data.rel.ro, "aw"; .balign 8
        pointer: .quad twice
    """,
    "second": ".text; .skip 9000; .global twice; twice: add x0, x0, x0; ret",
}
LOADER = """
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
long answer(void);
int main(void) {
  void *start = (void *)START;
  if (mmap(start, BYTES, PROT_READ | PROT_EXEC, MAP_PRIVATE, open("image", O_RDONLY), 0) != start) return 1;
  printf("%ld %ld", answer(), ((long (*)(void))ENTRY)());
}
"""


@WITH_QEMU
def test_arm_code_computes_what_the_system_linker_makes_it(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    for name, text in SOURCES.items():
        (tmp_path / f"{name}.s").write_text(f"{text}\n")
    run("aarch64-linux-gnu-gcc", "-c", "first.s", "second.s")
    objects = [(tmp_path / f"{name}.o").read_bytes() for name in SOURCES]
    assert len({place[1] for _, places in ElfObject(objects[0]).relocations() for place in places}) == 12

    code = LinkedCode(join_objects(objects))
    start, size = code._base, len(code._image)
    (tmp_path / "image").write_bytes(ctypes.string_at(start, size))
    (tmp_path / "loader.c").write_text(LOADER)
    places = f"-DSTART={start}", f"-DBYTES={size}", f"-DENTRY={code.functions[b'answer'][0]}"
    run("aarch64-linux-gnu-gcc", "-static", *places, "loader.c", "first.o", "second.o", "-o", "loader")
    expected = 16 * (0xCD + 0x89AB + 0x01234567 + 1000 + 20000 + 300000)
    assert run("qemu-aarch64", "loader").split() == [str(expected)] * 2
