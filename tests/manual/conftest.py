from tests.pytorch.conftest import quick_device, references

__all__ = ["quick_device", "references"]
