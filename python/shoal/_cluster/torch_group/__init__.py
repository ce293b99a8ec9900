"""A torch.distributed group across meshes. Only its workers import torch."""
