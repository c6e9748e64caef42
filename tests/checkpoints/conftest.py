import pytest

from tests.pytorch.conftest import fresh_compiler, quick_device, references  # noqa: F401

pytest.importorskip("transformers")
