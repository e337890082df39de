import weakref

import torch
from safetensors.torch import load_file

from support.formats.tensor_files import write_tensors


def test_the_safetensors_library_reads_what_we_write(tmp_path):
    tensors = {
        "odd bytes": torch.arange(3, dtype=torch.uint8),
        "scale": torch.tensor([[0.5]]),
        "halves": torch.randn(3, 5).bfloat16().T,
        "naïve": torch.randn(7).half(),
        "scalar": torch.tensor(2.0),
    }
    write_tensors(tmp_path, "model", tensors.items(), 2**20)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, atol=0, rtol=0)


def test_writing_lets_go_of_each_tensor_before_it_asks_for_the_next(tmp_path):
    made = []

    def make():
        assert not any(reference() is not None for reference in made)
        tensor = torch.ones(100)
        made.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    write_tensors(tmp_path, "model", ((str(i), make()) for i in range(5)), 800)
    assert [len(load_file(path)) for path in sorted(tmp_path.glob("*.safetensors"))] == [2, 2, 1]
