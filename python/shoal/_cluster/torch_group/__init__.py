"""A torch.distributed group across meshes. Only its members import torch."""
