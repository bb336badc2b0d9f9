"""The default dtype on a CPU follows from the processor and JAX's version."""

import jax
import pytest

from maxdeck.engine.models.common import compute_options

ZEN_3, ZEN_5 = "flags : fpu avx2 fma", "flags : fpu avx2 avx512f avx512_bf16"


@pytest.mark.parametrize(
    ("cpuinfo", "version", "flags", "expected"),
    [
        (ZEN_5, (0, 12, 1), "", True),
        (ZEN_5, (0, 12, 1), "--xla_cpu_max_isa=AMX_BF16", True),
        (ZEN_5, (0, 12, 1), "--xla_cpu_max_isa=AVX512", False),
        (ZEN_5, (0, 10, 2), "", False),
        (ZEN_3, (0, 12, 1), "", False),
        (None, (0, 12, 1), "", False),
    ],
)
def test_bfloat16_needs_instructions_that_xla_uses(cpuinfo, version, flags, expected, tmp_path, monkeypatch):
    if cpuinfo:
        (tmp_path / "cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(compute_options, "Path", lambda _: tmp_path / "cpuinfo")
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert compute_options.cpu_prefers_bfloat16() == expected
