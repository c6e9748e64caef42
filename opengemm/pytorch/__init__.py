"""The operators as PyTorch sees them. Importing this registers `torch.ops.opengemm`."""

from opengemm.pytorch import registration
from opengemm.pytorch.public import PUBLIC, UNCAST

registration.register_all()

__all__ = ["PUBLIC", "UNCAST"]
