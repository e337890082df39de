import os
import weakref

import safetensors.torch
import torch
from safetensors.torch import load_file, save_file

from support.formats.export import write_folder


def test_the_safetensors_library_reads_what_we_write(tmp_path):
    tensors = {
        "odd bytes": torch.arange(3, dtype=torch.uint8),
        "scale": torch.tensor([[0.5]]),
        "halves": torch.randn(3, 5).bfloat16().T,
        "naïve": torch.randn(7).half(),
        "scalar": torch.tensor(2.0),
    }
    write_folder(tmp_path, {}, tensors.items(), 2**20)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, atol=0, rtol=0)


def test_a_full_shard_is_written_and_let_go_of(tmp_path, monkeypatch):
    written = []

    def save(shard, *arguments):
        assert not any(reference() is not None for reference in written)
        written.extend(weakref.ref(tensor) for tensor in shard.values())
        save_file(shard, *arguments)

    monkeypatch.setattr(safetensors.torch, "save_file", save)
    write_folder(tmp_path, {}, ((str(i), torch.ones(100)) for i in range(5)), 800)
    assert [len(load_file(path)) for path in sorted(tmp_path.glob("*.safetensors"))] == [2, 2, 1]


def test_weights_are_as_readable_as_the_files_beside_them(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_folder(folder, {}, [("a", torch.ones(1)), ("b", torch.ones(1))], 1)
    assert len(os.listdir(folder)) == 3 and len({path.stat().st_mode for path in folder.iterdir()}) == 1
