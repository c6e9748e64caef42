"""The operators as PyTorch sees them. Importing this registers `torch.ops.opengemm`."""

from opengemm.pytorch import registration

registration.register_own()
