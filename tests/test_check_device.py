import pytest

from helpers import launch


def test_a_failed_stage_is_reported_and_the_next_still_runs(tmp_path):
    arguments = "--out", tmp_path / "report.md", "--only", "generation", "resume"
    result = launch(
        "benchmarks/check_device.py", *arguments, env={"CXX": "no-such-compiler", "CUDA_VISIBLE_DEVICES": ""}
    )
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert result.returncode == 1, result.stderr
    assert "## generation: FAILED" in report and "needs a C++ compiler" in report and "## resume: passed" in report


@pytest.mark.parametrize(
    ("packages", "status", "words"),
    [(["chardet", "bitsandbytes"], 0, ["paged-8bit: skipped", "fp32: passed"]), (["torch"], 1, ["named 'torch'"])],
)
def test_a_missing_package_still_leaves_a_report(tmp_path, packages, status, words):
    for name in packages:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError({f'No module named {name!r}'!r})")
    arguments = "--out", tmp_path / "report.md", "--only", "paged-8bit", "fp32"
    environment = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    assert launch("benchmarks/check_device.py", *arguments, env=environment).returncode == status
    assert all(word in (tmp_path / "report.md").read_text(encoding="utf-8") for word in words)


@pytest.mark.exhaustive
def test_every_stage_passes_on_this_machine(tmp_path):
    result = launch("benchmarks/check_device.py", "--out", tmp_path / "report.md", timeout=3000)
    assert result.returncode == 0, result.stdout + result.stderr
