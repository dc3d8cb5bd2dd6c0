import struct

import gguf
import numpy as np
import pytest

import quantir
from quantir.api.sources import find_model
from quantir.frontend.huggingface import load_checkpoint
from quantir.frontend.huggingface.gguf import load_config, load_tokenizer
from quantir.frontend.huggingface.gguf.container import read_contents
from quantir.frontend.huggingface.tensors import read
from test.gguf_files import Type, assert_close, convert, logits, tiny, write


@pytest.fixture(scope="module")
def model():
    return tiny(vocab_size=264, intermediate_size=32)


@pytest.fixture(scope="module")
def converted(model):
    return convert(model, "Q4_0")


@pytest.fixture
def path(tmp_path, converted):
    return write(tmp_path / "model.gguf", *converted)


@pytest.fixture
def shards(tmp_path, converted):
    write(tmp_path / "m[1].gguf", *converted, split_max_tensors=5, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def array(kind, count):
    return header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, kind, count)


def tensor(shape, kind=0, offset=0, name=b"t"):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize("alignment", [32, 256])
def test_a_header_is_read_as_the_gguf_package_reads_it(tmp_path, alignment):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "any")
    writer.add_custom_alignment(alignment)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"STRING": "é", "BOOL": True}.get(kind.name, -5 if kind.name[0] in "IF" else 200)
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}S", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_tensor("a", np.arange(30, dtype=np.float16).reshape(2, 3, 5))
    writer.add_tensor("b", np.arange(68, dtype=np.uint8).reshape(2, 34), raw_dtype=Type.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    contents, reader = read_contents(tmp_path / "m.gguf"), gguf.GGUFReader(tmp_path / "m.gguf")
    wanted = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert {key: np.asarray(value).tolist() for key, value in contents.metadata.items()} == wanted
    for ours, theirs in zip(contents.tensors.values(), reader.tensors, strict=True):
        assert (ours.type, ours.shape[::-1]) == (theirs.tensor_type.name, tuple(theirs.shape))
        assert read(ours.data).numpy().tobytes() == theirs.data.tobytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs", "not a GGUF file"),
        (header(version=77), "version 77"),
        (header(tensors=2**62), "the header, at byte 0: It claims 4611686018427387904 tensors"),
        (header(keys=2**40), "claims 1099511627776 keys"),
        (header(keys=1) + struct.pack("<Q", 2**63), "key 1 of 1, at byte 24: .* bytes of name"),
        (header(keys=1) + text(b"k") + struct.pack("<IQ", 8, 2**63), "`k`, at byte 33: It needs"),
        (header(keys=1) + text(b"\x1b") + struct.pack("<I", 13), r"`\\x1b`.*type is 13"),
        (header(keys=2) + (text(b"k") + bytes(5)) * 2, "`k` comes twice"),
        (header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (array(0, 2**60), "`k`.* elements"),
        (array(8, 2**20), "`k`.* the file ends"),
        (array(9, 1) + struct.pack("<IQ", 9, 1) * 5000, "nesting"),
        (header(1) + text(b"t") + struct.pack("<I", 2**31), "`t`.* axes"),
        (header(1) + tensor([2**32, 2**32]), "`t` takes bytes 96 to .* the file ends"),
        (header(1) + tensor([2**60, 0]), "`t`: Its shape"),
        (header(1) + tensor([33], Type.Q4_0), "Q4_0 blocks of 32"),
        (header(1) + tensor([1], offset=4), "offset 4"),
        (header(2) + tensor([8]) + tensor([8], name=b"u") + bytes(99), "`t` .* overlap `u`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_header_is_refused_with_its_place(tmp_path, data, message):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(quantir.InvalidModelError, match=f"m.gguf: .*{message}"):
        load_checkpoint(tmp_path / "m.gguf")


def test_a_big_endian_file_is_refused(tmp_path, converted):
    path = write(tmp_path / "m.gguf", converted[0], {}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(quantir.UnsupportedError, match="big-endian"):
        load_checkpoint(path)


def test_a_file_that_is_cut_anywhere_is_refused(path):
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for size in (*range(4, 80), *random.integers(80, 6000, 100), *random.integers(6000, len(whole), 20)):
        path.write_bytes(whole[:size])
        with pytest.raises(quantir.InvalidModelError, match=f"byte.* the file ends at {size}"):
            load_checkpoint(path)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_a_mutated_header_loads_or_is_refused(path, seed):
    whole, random = np.fromfile(path, np.uint8), np.random.default_rng(seed)
    first, last = whole.tobytes().index(b"<pad>"), whole.tobytes().index(b"tokenizer.ggml.merges")
    data = min(each.data.offset for each in read_contents(path).tensors.values())
    refused = 0
    for place in random.choice([*range(first), *range(first, last, 30), *range(last, data)], 80):
        mutated = whole.copy()
        mutated[place] = random.choice([0, 1, 255, whole[place] ^ 1 << random.integers(8)])
        mutated.tofile(path)
        try:
            load_tokenizer(path).encode("ab c")
            assert logits(load_checkpoint(path)).shape == (17, 264)
        except quantir.InputError as error:  # The file is still valid, but spells a letter's token otherwise.
            assert "has no token for" in str(error)
        except quantir.Error as error:
            assert isinstance(error, quantir.InvalidModelError | quantir.UnsupportedError)
            refused += 1
    assert 0 < refused < 80


def test_a_split_model_is_read_from_any_shard_or_from_its_folder(shards, model):
    assert len(shards) == 4
    for source in (*shards, str(shards[0].parent)):
        assert_close(logits(load_checkpoint(source)), logits(model))
    assert find_model(shards[0].parent) == ("checkpoint", shards[0])


def test_a_shard_that_is_missing_or_out_of_place_is_named(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(quantir.InvalidModelError, match=r"00003-of-00004\.gguf: It is shard 2 of 4"):
        load_config(shards[0])
    shards[2].unlink()
    with pytest.raises(quantir.InvalidModelError, match=r"00003-of-00004\.gguf: .* missing"):
        load_config(shards[0])
    with pytest.raises(quantir.InvalidModelError, match="shard 1 of 4, but is named as 1 of 1"):
        load_config(shards[0].rename(shards[0].with_name("alone.gguf")))


def test_a_folder_stands_for_its_only_file(path, model):
    (path.parent / "config.json").write_text("{}")
    assert_close(logits(load_checkpoint(path.parent)), logits(model))
    assert find_model(path.parent) == ("checkpoint", path)
    path.with_name("other.gguf").touch()
    with pytest.raises(quantir.UsageError, match=r"Name one: model\.gguf, other\.gguf"):
        load_checkpoint(path.parent)
    with pytest.raises(quantir.UsageError, match="There is no file"):
        load_checkpoint("folder/absent.gguf")


def test_what_needs_a_configuration_refuses_a_gguf_file(path, model):
    with pytest.raises(quantir.UsageError, match="is a GGUF file"):
        load_checkpoint(path, model)
    with pytest.raises(quantir.UsageError, match="is a GGUF file"):
        quantir.quantize(path, "int4")
